"""The output folder: claiming it, and deciding where a launch starts."""
