"""Finds, reads and writes checkpoints: safetensors files, in any of the weight formats."""
