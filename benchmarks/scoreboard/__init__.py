"""Our default call against the fastest other library, row by row."""
