"""More than one process: connectors, pipeline ranks and Ray. Nothing here is imported unless a key asks for it."""
