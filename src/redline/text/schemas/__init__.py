"""Reads JSON schemas as people write them, for the grammars and for the parser of tool calls."""
