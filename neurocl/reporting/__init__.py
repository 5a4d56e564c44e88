"""Pictures of scans, and the pages that show them."""
