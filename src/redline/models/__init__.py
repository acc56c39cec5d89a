"""Decoders, composed from layers. Only a family with a residual path of its own has a file here."""
