"""Networks from volumes to features."""
