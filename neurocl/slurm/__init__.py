"""Slurm: the end of the allocation, the batch script and its submission."""
