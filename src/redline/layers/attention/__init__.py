"""One module for each attention kind."""
