"""Tool calls: the readers and grammar rules for each kind of syntax, and the tools' schemas."""
