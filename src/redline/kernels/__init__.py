"""The operations that layers call, for the CPU and the GPU. Start with `interface.py`."""
