"""Checks that each GPU kernel matches its reference, and gives the same bits in any batch."""
