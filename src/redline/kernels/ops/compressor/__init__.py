"""DeepSeek-V4's KV compressor, which pools each block of tokens into one cache entry."""
