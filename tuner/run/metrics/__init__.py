"""What a run reports: its history, loggers, progress bar, profile and summary."""
