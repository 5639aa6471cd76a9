"""The routes that speak: HTTP, the WebSocket and the voices."""
