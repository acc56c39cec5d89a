"""Qwen4's n-gram embeddings, which are looked up in host memory and added to the residual."""
