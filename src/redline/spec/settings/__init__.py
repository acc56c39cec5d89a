"""Declares every setting, and resolves what the user asked for into the values in effect."""
