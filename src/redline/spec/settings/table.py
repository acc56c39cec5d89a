"""The table of settings. The flags, the docs page and `/server_info` all come from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from redline.spec.settings.declaration import Declaration
from redline.spec.settings.origins import Explained
from redline.spec.settings.sections.capacity import CapacitySettings
from redline.spec.settings.sections.devices import DeviceSettings
from redline.spec.settings.sections.generation import GenerationSettings
from redline.spec.settings.sections.model import ModelSettings
from redline.spec.settings.sections.server import ServerSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    ServerSettings, GenerationSettings, CapacitySettings, DeviceSettings, ModelSettings, Explained
):
    """The settings in effect, with the origin of each.

    `resolve` makes them once at start-up, and every process then reads the same frozen copy. Each
    field is also a row of the table, so declaring one in `sections/` adds its flag and its
    documentation. The last base's rows come first.
    """


TABLE: Mapping[str, Declaration] = {
    entry.name: entry.metadata["declaration"] for entry in fields(Settings) if entry.metadata
}
