"""From files, hub data sets and the user's Python to rows of named columns, and from those to examples."""
