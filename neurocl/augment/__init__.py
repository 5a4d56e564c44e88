"""Augmentation of whole batches on the training device: each view's parameters are drawn, then applied."""
