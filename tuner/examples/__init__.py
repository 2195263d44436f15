"""The rows, rewards and tools of the bundled examples. Each file stands alone, so that it can be copied."""
