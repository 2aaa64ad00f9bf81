"""What the commands print. Only these modules load rich."""
