"""Networks from volumes to label maps."""
