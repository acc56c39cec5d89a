"""Redline: a fast, exact server for quantized mixture-of-experts models."""

__version__ = "0.1.0"
