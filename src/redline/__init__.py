"""Redline: a fast, exact server for quantized mixture-of-experts models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redline.engine.embedded import Engine

__version__ = "0.2.0"
__all__ = ["Engine"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands that run no model start at once.
    if name == "Engine":
        from redline.engine.embedded import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
