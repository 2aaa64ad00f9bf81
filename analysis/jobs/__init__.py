"""Joins the runs in a folder into jobs: attempts that follow each other, and roles that run side by side."""
