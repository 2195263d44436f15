"""The engine that takes a step, and the run that takes many."""
