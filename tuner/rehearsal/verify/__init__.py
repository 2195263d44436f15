"""`tune verify`: a layout against one process, on a tiny model."""
