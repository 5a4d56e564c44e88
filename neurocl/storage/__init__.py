"""Files that must survive a kill: atomic writes, checkpoints, and the claim on a folder."""
