"""Judging a segmentation model, case by case."""
