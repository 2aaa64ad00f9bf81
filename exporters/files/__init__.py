"""One file for each format that programs read."""
