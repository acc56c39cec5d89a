"""`redline tune`: time the tiles of a model's GEMMs on this GPU, and keep the best."""

import json
import statistics
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from rich.console import Console
from rich.table import Column, Table

from redline.checkpoint.hub import locate
from redline.checkpoint.progress import show_progress
from redline.cli.gpu import open_gpu
from redline.cli.parser import CommandParser
from redline.cli.plan_flags import LAYOUT_NAMES, add_layout_flags
from redline.cli.values import user_path
from redline.lab.io.tables import print_json, print_note, print_text
from redline.spec.errors import SettingError
from redline.spec.model_config import read_shape
from redline.spec.settings.parallel import settle_layout
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.resolve import shape_with_formats
from redline.spec.settings.validation import validate
from redline.spec.sharding import check_layout

if TYPE_CHECKING:
    from redline.kernels.tuning import Choice


def _parser() -> CommandParser:
    parser = CommandParser(
        "tune",
        "Time the tiles of a model's GEMMs on this GPU, and store the "
        "fastest. Only the model's config files are read. A tile never changes a result.",
    )
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument(
        "--quantization", metavar="FORMAT", help="tune for this format, whatever the model's own"
    )
    parser.add_argument(
        "--dense-format", default="stored", metavar="FORMAT", help="as `redline serve` is given it"
    )
    parser.add_argument(
        "--json-model-override-args",
        default="{}",
        metavar="JSON",
        help="keys that replace those of config.json",
    )
    parser.add_argument(
        "--output",
        type=user_path,
        metavar="FILE",
        help="the table to add to (default: the one that serving reads)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    add_layout_flags(parser)
    parser.add_argument("--base-gpu-id", type=int, default=0, metavar="N", help="which GPU")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    names = "quantization", "dense_format", "json_model_override_args"
    dense_format = validate({name: vars(args)[name] for name in names})["dense_format"]
    layout = settle_layout(PendingSettings({name: vars(args)[name] for name in LAYOUT_NAMES}))
    with open_gpu(args.base_gpu_id) as kernels:
        from redline.kernels.ops.gemm.table import check_updatable, update_table, user_table
        from redline.kernels.tuning import compile_candidates, tune
        from redline.worker.trial import tuning_workloads

        card = kernels.runtime.card
        path = args.output or user_table(card)
        check_updatable(path, card)
        overrides = json.loads(args.json_model_override_args)
        shape = read_shape(locate(args.model, weights=False, revision=args.revision), overrides)
        if shape.gpu_obstacle:
            raise SettingError(f"there is nothing to tune: {shape.gpu_obstacle}")
        shape = replace(shape_with_formats(shape, args.quantization), dense_format=dense_format)
        check_layout(shape, layout, on_gpu=True)
        workloads = tuning_workloads(kernels, shape, layout)
        print_note(f"Compiling the candidates for {card.name}; this takes minutes.")
        gemms = compile_candidates(kernels, workloads)
        latest = {}
        with show_progress("Timing tiles", len(gemms)) as advance:
            for choice in tune(kernels, workloads):
                # Tiles are stored one by one, so that an interrupted run keeps what it found.
                update_table(path, card, {choice.gemm: choice.tile})
                latest[choice.gemm] = choice
                advance(1)

    choices = list(latest.values())
    if args.json:
        document = {
            "format_version": 1,
            "model": args.model,
            "card": card.name,
            "table": str(path),
            "mean_gain": statistics.mean(map(_gain, choices)),
            "choices": [_entry(choice) for choice in choices],
        }
        print_json(document)
        return 0
    Console().print(_summary(choices))
    print_text(f"Wrote {len(choices)} tiles to {path}.")
    if path.resolve() != user_table(card).resolve():
        print_text(f"Serving reads {user_table(card)}; copy the table there to use it.")
    return 0


def _gain(choice: "Choice") -> float:
    return 1 - choice.after_us / choice.before_us


def _entry(choice: "Choice") -> dict[str, Any]:
    return {
        "product": choice.gemm._asdict(),
        "tile": choice.tile._asdict(),
        "before_us": choice.before_us,
        "after_us": choice.after_us,
    }


def _summary(choices: list["Choice"]) -> Table:
    names = "Tokens", "GEMMs", "Now faster", "Mean time saved", "Most time saved"
    table = Table(*(Column(name, justify="right") for name in names))
    for tokens in sorted({choice.gemm.tokens for choice in choices}):
        gains = [_gain(choice) for choice in choices if choice.gemm.tokens == tokens]
        counts = tokens, len(gains), sum(gain > 0 for gain in gains)
        table.add_row(*map(str, counts), f"{statistics.mean(gains):.1%}", f"{max(gains):.1%}")
    return table
