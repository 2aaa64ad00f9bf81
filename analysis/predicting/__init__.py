"""Predicts memory and time for layouts that were never run. `docs/predicting.md` explains the model."""
