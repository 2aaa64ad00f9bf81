"""Judges runs against each other: two for `compare`, and many for `sweep`."""
