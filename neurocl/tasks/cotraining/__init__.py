"""Co-training of narrow classifiers."""
