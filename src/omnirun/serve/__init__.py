"""The HTTP and WebSocket server. All but `config` needs the `serve` extra."""
