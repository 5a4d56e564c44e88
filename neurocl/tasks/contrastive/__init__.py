"""Subject-contrastive pretraining."""
