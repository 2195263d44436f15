"""The engine, which takes one training step on any layout."""
