"""The few types that the layers above share."""
