"""Causal language models in Hugging Face's layout."""
