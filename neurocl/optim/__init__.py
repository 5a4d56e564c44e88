"""Optimizers, their parameter groups, and the rate as a function of the step."""
