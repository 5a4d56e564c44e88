"""Masked reconstruction."""

REGISTERED = {"masked": f"{__name__}.task:Masked"}
