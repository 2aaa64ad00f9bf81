"""The guard, the patches and the helpers that every other folder builds on."""
