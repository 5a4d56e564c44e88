"""The one training loop, its backends and update rules, and the Task and Hook interfaces."""
