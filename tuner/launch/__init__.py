"""Starting a recipe, in this process or under torchrun, and reporting how it ended."""
