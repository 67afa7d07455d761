"""One file for each name that `evaluate` takes."""
