"""The engine core: the step loop, and one scheduler for each DP rank."""
