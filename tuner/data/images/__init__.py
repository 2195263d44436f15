"""From the images that rows name to their tokens, pixels and features. Pillow and transformers load on first use."""
