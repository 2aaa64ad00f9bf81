"""Records become a `Run`, and a run becomes figures. Nothing here imports torch."""
