"""Memory use and least step times, computed from a model's shape alone."""
