"""Judging an encoder beside its controls."""
