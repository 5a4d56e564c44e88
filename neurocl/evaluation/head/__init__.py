"""Judging a model that predicts classes or values."""
