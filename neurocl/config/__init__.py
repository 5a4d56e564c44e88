"""Typed, strict settings and the recipes that fill them."""
