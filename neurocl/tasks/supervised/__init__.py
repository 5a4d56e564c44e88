"""Classification and regression."""

REGISTERED = {"supervised": f"{__name__}.task:Supervised"}
