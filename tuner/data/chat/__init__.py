"""From messages to text, and to the parts of that text that are trained."""
