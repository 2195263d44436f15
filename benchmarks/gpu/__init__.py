"""`make gpu`: one command that proves a GPU."""
