"""Pictures in a decoder: transformers' vision towers, and where their features go."""
