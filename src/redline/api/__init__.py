"""HTTP routes, wire formats and metrics."""
