"""torchtune's configs and names, turned into ours. Only the CLI calls this, and nothing else knows of torchtune."""
