"""One description for each attention kind. `layers/attention/` has the layers that run them."""
