"""The flags for the card and the parallel layout, which `plan` and `explain` share."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from redline.cli.flags import parse_settings
from redline.engine.probe import probe_hardware
from redline.lab.plan.machine import Machine, local_machine, named_card
from redline.spec.cost.cards import CARD_NAMES
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.kinds import Switch
from redline.spec.settings.parallel import settle_layout
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.spellings import spellings_of
from redline.spec.settings.table import TABLE

LAYOUT_NAMES = "tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention", "attn_dp_size"


def add_gpu_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        default="local",
        metavar="NAME",
        help=f"{', '.join(CARD_NAMES)}, a JSON file, or local (the default)",
    )


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layout, with SGLang's meanings").add_argument
    for name in LAYOUT_NAMES:
        switch = isinstance(TABLE[name].kind, Switch)
        form: dict[str, Any] = {"action": "store_true"} if switch else {"type": int, "metavar": "N"}
        add(*spellings_of(name), default=None, help=TABLE[name].help, **form)


def parse_launch(
    argv: Sequence[str], prog: str, environment: Mapping[str, str] | None = None
) -> tuple[dict[str, Any], ParallelConfig | None]:
    """Parses flags of `redline serve`. Returns the other settings, and the layout if given."""
    requested = parse_settings(argv, prog, environment)
    names = *LAYOUT_NAMES, "enable_expert_parallel"
    if not requested.keys() & names:
        return requested, None
    layout = settle_layout(PendingSettings(requested))
    # On one GPU these flags stay among the settings, which then say that they have no effect.
    moved = names if layout.gpus > 1 or layout.ep > 1 else ()
    return {name: value for name, value in requested.items() if name not in moved}, layout


def machine_for(gpu: str, requested: Mapping[str, Any]) -> Machine:
    if gpu.lower() != "local":
        return Machine(named_card(gpu))
    hardware = probe_hardware(gpus=requested.get("device") != "cpu")
    return local_machine(hardware, requested.get("base_gpu_id", 0))
