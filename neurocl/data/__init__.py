"""From scans and tables on disk to a checked, memory-mapped store, and the batches drawn from it."""
