"""Subject-level contrast and masked reconstruction together."""

REGISTERED = {"hybrid": f"{__name__}.task:Hybrid"}
