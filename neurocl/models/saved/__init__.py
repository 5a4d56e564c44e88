"""Trained models on disk: their card, opening them, and exporting them."""
