"""Per-head norm and rotation of queries and keys, fused with the cache write."""
