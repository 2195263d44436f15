"""The optimizer, its step and its learning-rate schedule."""
