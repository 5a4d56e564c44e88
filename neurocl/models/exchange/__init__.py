"""Other tools' formats: their weights as a start, and exports for them."""
