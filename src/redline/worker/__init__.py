"""Runs one step on one device: buffers, graphs and sampling."""
