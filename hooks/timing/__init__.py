"""The marks, intervals and counts of one iteration."""
