"""Rebuilds detailed iterations from their operations, and plays them again with some of those changed."""
