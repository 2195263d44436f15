"""`sync_to`: a copy of the run folder in an object store, from which a launch on another machine continues."""
