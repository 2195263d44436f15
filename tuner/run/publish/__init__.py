"""What goes out with a model: its card, its scores and its quantised export."""
