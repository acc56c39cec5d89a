"""The worker for a GPU."""
