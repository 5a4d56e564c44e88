"""Augmentation on a GPU, in Triton: one kernel resamples and shades, and one more runs for each filtered axis."""
