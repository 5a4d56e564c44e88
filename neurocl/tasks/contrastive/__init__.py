"""Subject-contrastive pretraining."""

REGISTERED = {"contrastive": f"{__name__}.task:Contrastive"}
