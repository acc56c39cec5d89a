"""`redline plan`: memory, capacity and the speed limit, from a model's config files."""

import math

from redline.checkpoint.hub import locate
from redline.cli.parser import CommandParser
from redline.cli.plan_flags import add_gpu_flag, add_layout_flags, machine_for, parse_launch
from redline.cli.values import listed
from redline.lab.client.workload import check_ranges
from redline.lab.io.tables import print_result
from redline.lab.plan.machine import with_named_link
from redline.lab.plan.model import read_model
from redline.lab.plan.planner import Question, make_plan
from redline.lab.plan.wording import plan_sections
from redline.spec.cost.cards import LINKS
from redline.spec.errors import SettingError
from redline.spec.parallel import MAX_GPUS
from redline.spec.settings.tiers import GB

_MAX_LEVELS, _MAX_CONCURRENCY = 64, 2**24
_RANGES = {"gpus": (1, MAX_GPUS), "request_tokens": (1, 2**31), "host_memory": (0.001, 10**6)}


def _parser() -> CommandParser:
    parser = CommandParser(
        "plan",
        "Show what a server would hold, and the least time that its steps can take. "
        "MODEL is a folder or a hub name; no weights are needed. Exits with 1 if it does not fit.",
        usage="%(prog)s MODEL [--gpu NAME] [--gpus N] [flags of redline serve]",
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    add("-h", "--help", action="store_true", help="show this message")
    add_gpu_flag(parser)
    add("--gpus", type=int, metavar="N", help="rank the layouts on N GPUs")
    add(
        "--link",
        metavar="NAME",
        help=f"between GPUs: {', '.join(LINKS)}, or a file of `redline selftest -o` "
        "(default: the card's usual)",
    )
    add(
        "--concurrency",
        type=listed(int),
        default=(),
        metavar="N,N",
        help="for the floors; layouts are ranked at the largest (default: 64)",
    )
    add(
        "--request-tokens",
        type=int,
        metavar="N",
        help="a request's prompt and output, for the floors (default: 1024) and the cache's tiers",
    )
    add(
        "--host-memory",
        type=float,
        metavar="GB",
        help="available on the host, which sizes its cache (default: unknown for a named card)",
    )
    add("--accept-length", type=float, metavar="X", help="tokens a step, under speculation")
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if args.help:
        add_layout_flags(parser)
        parser.print_help()
        return 0
    check_ranges(args, _RANGES)
    requested, layout = parse_launch(rest, "redline plan")
    if "model_path" not in requested:
        raise SettingError("name a model: a folder with config.json, or a hub name")
    if layout and args.gpus not in (None, layout.gpus):
        raise SettingError(f"--gpus is {args.gpus}, but the layout ({layout}) takes {layout.gpus}")
    if len(args.concurrency) > _MAX_LEVELS:
        raise SettingError(f"--concurrency takes up to {_MAX_LEVELS} values")
    if not all(1 <= level <= _MAX_CONCURRENCY for level in args.concurrency):
        raise SettingError(f"--concurrency must be from 1 to {_MAX_CONCURRENCY:,}")
    if args.accept_length is not None and not 1 <= args.accept_length < math.inf:
        raise SettingError("--accept-length must be at least 1")
    machine = machine_for(args.gpu, requested)
    if args.host_memory is not None:
        machine = machine._replace(host_bytes=round(args.host_memory * GB))
    if machine.card:
        machine = machine._replace(card=with_named_link(machine.card, args.link))
    elif (args.gpus or 1) > 1:
        raise SettingError("no GPU is visible here; name a card with --gpu")

    folder = locate(requested["model_path"], weights=False, revision=requested.get("revision"))
    model = read_model(folder, requested)
    plan = make_plan(
        Question(
            model,
            requested,
            machine,
            layout,
            args.gpus or 1,
            args.concurrency,
            args.request_tokens,
            args.accept_length,
        )
    )
    print_result(args.json, plan, plan_sections(plan))
    return 0 if plan["fits"] else 1
