"""Pools each block of tokens into one row: a DeepSeek-V4 entry, or a GLM-5.3-Flash index key."""
