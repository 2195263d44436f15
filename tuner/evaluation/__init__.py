"""Generation, scores and the report."""
