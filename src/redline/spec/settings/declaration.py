"""What one row of the settings table holds, and how its name and value are shown."""

from dataclasses import dataclass, field
from typing import Any

from redline.spec.settings.foreign import VARIABLE_PREFIXES
from redline.spec.settings.kinds import Kind, Secrets

HIDDEN = "[hidden]"


@dataclass(frozen=True)
class Declaration:
    """One row of the table: what a setting takes, and how the help and the docs describe it."""

    section: str
    kind: Kind
    default: Any  # None means unset, or derived as `help` says
    help: str
    aliases: tuple[str, ...]


def declare(section: str, kind: Kind, default: object, help: str, *aliases: str) -> Any:
    declaration = Declaration(section, kind, default, help, aliases)
    return field(repr=not isinstance(kind, Secrets), metadata={"declaration": declaration})


def flag(name: str, value: object = None) -> str:
    """How a name is written. With the value False, it is the flag that turns a switch off."""
    if name.startswith((*VARIABLE_PREFIXES, "-")):
        return name
    head, dot, keys = name.partition(".")
    return "--" + "no-" * (value is False) + head.replace("_", "-") + dot + keys
