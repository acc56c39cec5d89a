"""Process groups, the all-reduce, and KV transfer between a prefill and a decode server."""
