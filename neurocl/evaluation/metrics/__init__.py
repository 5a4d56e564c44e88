"""Figures of merit, as functions of arrays."""
