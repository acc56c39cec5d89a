"""Measures the live sides of a comparison: running servers, and commands that start one."""
