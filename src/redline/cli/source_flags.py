"""The flags that `explain` and `diff` share: what to assume where a source does not say."""

import re
from argparse import Namespace
from typing import Any

from redline.cli.parser import CommandParser
from redline.cli.plan_flags import add_gpu_flag, machine_for, parse_launch
from redline.lab.explain.from_launch import Assumptions
from redline.lab.explain.sglang_flags import parse_version
from redline.lab.plan.machine import Machine
from redline.spec.cost.cards import CARD_NAMES, find_card
from redline.spec.errors import SettingError

SOURCE_HELP = (
    "a server's URL; a launch command in quotes; or a log, shell script, systemd unit, Compose "
    "or Kubernetes file, with FILE#N for one of its starts, and - for standard input"
)


def parse_with_source_flags(parser: CommandParser, argv: list[str], usage: str) -> Namespace:
    parser.allow_abbrev = False
    add_gpu_flag(parser)
    parser.add_argument("--sglang-version", metavar="X.Y.Z", help="where the source names none")
    parser.add_argument("--all", action="store_true", help="list every setting")
    args, extra = parser.parse_known_args(argv)
    if extra:  # the error does not quote them, because one may be an API key
        parser.error(f"give {usage} and the flags in --help; put a launch command in quotes")
    return args


def assumptions(args: Namespace) -> Assumptions:
    if args.sglang_version and not parse_version(args.sglang_version):
        raise SettingError(f"--sglang-version must be like 0.5.12, not {args.sglang_version!r}")
    named = _named_machine(args.gpu)

    def machine(requested: dict[str, Any]) -> Machine:
        return named or machine_for("local", requested)

    gpu = named.card.gpu if named and named.card else None
    return Assumptions(
        gpu,
        args.sglang_version,
        lambda words, variables: parse_launch(words, "redline serve", variables),
        machine,
    )


def _named_machine(name: str) -> Machine | None:
    """Returns the machine that --gpu names.

    An architecture such as sm120 means its largest card.
    """
    if name.lower() == "local":
        return None
    if match := re.fullmatch(r"sm_?(\d{2,3})a?", name.lower()):
        cards = filter(None, map(find_card, CARD_NAMES))
        if fitting := [c for c in cards if c.gpu.capability == divmod(int(match[1]), 10)]:
            return Machine(max(fitting, key=lambda card: card.gpu.free_memory))
    return machine_for(name, {})
