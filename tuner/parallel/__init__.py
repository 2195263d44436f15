"""Tensor, pipeline, context and data parallelism, applied to a model from outside."""
