"""Decides where iterations begin and end, and follows what happens inside them."""
