"""The output directory and its stored formats."""
