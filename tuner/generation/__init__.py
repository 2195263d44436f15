"""Sampling tokens from a model's stages, with a KV cache."""
