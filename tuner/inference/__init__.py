"""Using a finished model: finding it, loading it, and asking it."""
