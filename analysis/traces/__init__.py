"""Reads the files of vendors' profilers and of Flight Recorder, and works out what they show."""
