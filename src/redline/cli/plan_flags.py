"""The flags that `plan` and `explain` take besides the server's: the card and the layout."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from redline.cli.flags import OneLineParser, parse_settings
from redline.engine.probe import probe_hardware
from redline.lab.plan.machine import Machine, local_machine, named_card
from redline.spec.cards import CARD_NAMES
from redline.spec.parallel import MAX_GPUS, Layout

_SIZES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "ep": "expert"}


def count_up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        digits = text.strip()
        if not (digits.isdecimal() and len(digits) < 20 and 1 <= int(digits) <= most):
            raise argparse.ArgumentTypeError(f"must be from 1 to {most}, not {text[:40]!r}")
        return int(digits)

    return count


def add_gpu_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        default="local",
        metavar="NAME",
        help=f"{', '.join(CARD_NAMES)}, a JSON file, or local (the default)",
    )


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layout, with SGLang's meanings").add_argument
    for short, word in _SIZES.items():
        add(
            f"--{short}-size",
            f"--{short}",
            f"--{word}-parallel-size",
            f"--{word}-parallel",
            dest=short,
            type=count_up_to(MAX_GPUS),
            metavar="N",
        )
    add("--enable-dp-attention", action="store_true", help="--dp-size divides the tensor ranks")
    add("--attn-dp-size", type=count_up_to(MAX_GPUS), metavar="N", help="both of those in one")


def parse_launch(argv: Sequence[str], prog: str) -> tuple[dict[str, Any], Layout | None]:
    """The server's settings without the layout, and the layout if one is given."""
    parser = OneLineParser(prog=prog, allow_abbrev=False, add_help=False)
    add_layout_flags(parser)
    args, rest = parser.parse_known_args(argv)
    requested = parse_settings(rest, prog)
    if args.attn_dp_size:
        if args.dp not in (None, args.attn_dp_size):
            parser.error("--attn-dp-size and --dp-size differ; give one of them")
        args.dp, args.enable_dp_attention = args.attn_dp_size, True
    sizes = {short: size for short in _SIZES if (size := getattr(args, short))}
    if args.enable_dp_attention and "dp" not in sizes:
        parser.error("--enable-dp-attention needs --dp-size")
    if not sizes:
        return requested, None
    requested |= {f"{short}_size": 1 for short in ("tp", "pp", "dp") if sizes.get(short) == 1}
    return requested, Layout(**sizes, dp_attention=args.enable_dp_attention and args.dp > 1)


def machine_for(gpu: str, requested: Mapping[str, Any]) -> Machine:
    if gpu.lower() != "local":
        return Machine(named_card(gpu))
    hardware = probe_hardware(gpus=requested.get("device") != "cpu")
    return local_machine(hardware, requested.get("base_gpu_id", 0))
