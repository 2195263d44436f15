"""`tune eval`, lm-eval's tasks, and the report."""
