"""Co-training of narrow classifiers."""

REGISTERED = {"cotraining": f"{__name__}.task:Cotraining"}
