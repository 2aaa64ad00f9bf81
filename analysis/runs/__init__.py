"""Joins the ranks' records into a run, and tells its layout and its status."""
