"""The gated delta rule, with its convolution and output norm."""

__all__: list[str] = []
