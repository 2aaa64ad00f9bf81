"""Starts and ends the profile of a running job, and writes its exports."""
