"""The HTTP and WebSocket server. Every module except `config` needs the `serve` extra."""
