"""The engine as callers see it: calls, streams, open requests and long texts, in their own threads."""
