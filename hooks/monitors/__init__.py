"""Watches a rank from beside its training: its progress, its host and its exit."""
