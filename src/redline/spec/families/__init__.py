"""One module for each model family: its config keys, its refusals and its module names."""
