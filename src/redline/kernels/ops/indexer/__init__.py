"""Sparse attention's indexer, which picks the top-k cached entries for each token to attend to."""
