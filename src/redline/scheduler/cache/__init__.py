"""The prefix cache: its pages on the device, in host memory and on disk, and what it evicts."""
