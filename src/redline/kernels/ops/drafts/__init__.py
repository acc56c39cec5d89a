"""N-gram drafts, and the bookkeeping that keeps a GPU's drafting and verifying in its graphs."""

__all__: list[str] = []
