"""Gated delta net (linear attention): the delta rule, with its convolution and output norm."""
