"""Predicts memory and time for layouts that were never run. `docs/will-it-fit.md` explains the model."""
