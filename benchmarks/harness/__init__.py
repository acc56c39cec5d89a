"""The code that benchmarks share. Each module one level up is a command."""
