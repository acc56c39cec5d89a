"""What a log adds up to, and what to change: its figures, with what `explain` finds in it."""

__all__: list[str] = []
