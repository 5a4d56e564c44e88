"""Saving, pausing, evaluation, early stopping and logging, as hooks on the loop."""
