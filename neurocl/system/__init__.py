"""This process and its machine: cores, signals and progress."""
