"""Which scans and patches make up a step."""
