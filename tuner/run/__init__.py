"""A run: many steps, with their checkpoints, validations and stops."""
