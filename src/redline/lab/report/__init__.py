"""Runs and comparisons as a page, a spreadsheet or Markdown."""

__all__: list[str] = []
