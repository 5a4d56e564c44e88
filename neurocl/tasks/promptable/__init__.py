"""Promptable segmentation with SAM."""
