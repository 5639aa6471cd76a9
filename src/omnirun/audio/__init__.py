"""Sound outside the models: recordings, saved voices, filters and encoded files."""
