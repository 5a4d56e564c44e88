"""Puts a run together: settings, task, backend, hooks and loop."""
