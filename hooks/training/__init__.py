"""Hooks on the calls that make up training."""
