"""`rankprof sweep`: runs one job over many configs."""
