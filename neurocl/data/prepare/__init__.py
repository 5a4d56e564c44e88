"""From listed scans to a published store."""
