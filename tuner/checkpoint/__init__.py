"""Weights in and out: the starting model, resume state and the export."""
