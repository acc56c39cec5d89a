"""One folder for each operation: its reference, its CPU kernel and its GPU kernel."""
