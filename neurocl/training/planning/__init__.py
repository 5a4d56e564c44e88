"""`neurocl doctor --gpu`: a run that does not exist yet, calculated from a pilot store."""
