"""The decoder, its families, and finding a model's files."""
