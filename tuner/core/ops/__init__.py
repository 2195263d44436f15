"""Tensor operations with their own backward passes, and the collectives of tensor parallelism."""
