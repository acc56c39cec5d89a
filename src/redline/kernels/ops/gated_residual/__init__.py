"""Qwen4's hyper-connections, which read and write several residual streams through gates."""
