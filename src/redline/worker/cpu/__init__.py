"""The worker for the CPU."""
