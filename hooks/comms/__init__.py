"""Sees every transfer and collective, and the job's waits for them."""
