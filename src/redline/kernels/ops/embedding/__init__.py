"""The embedding lookup, and the gathering of the rows whose logits are wanted."""
