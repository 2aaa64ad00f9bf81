"""The typed tables that readers fill, and the arithmetic on one iteration's rows."""
