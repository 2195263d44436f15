"""`tune sweep`: a run for each combination of some settings."""
