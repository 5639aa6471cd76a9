"""The routes of a text model: chat, completions and embeddings."""
