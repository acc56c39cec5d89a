"""Reads the images of a request: finds their files, checks them, and decodes them."""
