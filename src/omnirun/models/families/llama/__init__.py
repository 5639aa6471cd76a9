"""Llama, and the text models that differ from it only by a flag: Qwen2, Qwen3 and Qwen3-MoE."""
