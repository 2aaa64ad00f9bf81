"""Takes a rank's record to the disk."""
