"""Samples the training thread's stack, and asks at each sample whether the device is idle."""
