"""The residual sum, fused with the RMS norm that follows it."""
