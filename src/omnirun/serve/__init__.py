"""The HTTP and WebSocket server. It needs the `serve` extra."""
