"""Benchmarks of kernels and whole servers, beside other engines and the hardware floor.

Each module here is a command: `python -m benchmarks.NAME`. A *peer* is another engine or library.
The *floor* is the least time that the card's bandwidth and FLOPs allow.
"""
