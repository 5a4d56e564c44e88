"""Networks, and loading them from exports and runs."""
