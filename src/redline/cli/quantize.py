"""`redline quantize`: write a model again in block FP8 or NVFP4."""

import shlex
import signal

from rich.filesize import decimal

from redline.cli.parser import CommandParser
from redline.cli.values import user_path
from redline.lab.io.tables import print_json, print_text
from redline.spec.errors import SettingError
from redline.spec.layers.weights import Role
from redline.spec.model_config import read_shape
from redline.spec.signals import TERMINATING, StopSignals
from redline.spec.weight_formats import QuantMethod

_LAYERS: dict[str, tuple[Role, ...]] = {
    "experts": ("experts",),
    "mlp": ("experts", "mlp"),
    "all": ("experts", "mlp", "attention"),
}


def _parser() -> CommandParser:
    about = "Write a model again in block FP8 or NVFP4."
    parser = CommandParser("quantize", about)
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("out", metavar="OUT", type=user_path, help="a new or empty folder")
    parser.add_argument("--format", required=True, type=str.lower, choices=["nvfp4", "fp8"])
    parser.add_argument(
        "--layers",
        choices=_LAYERS,
        help="experts; mlp adds dense MLPs (the default for nvfp4); all adds attention (the "
        "default for fp8). Routers, embeddings and the head are never quantized",
    )
    parser.add_argument(
        "--layout",
        choices=["modelopt", "compressed-tensors"],
        help="how NVFP4 tensors are named and scaled (default: modelopt)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    if args.layout and args.format == "fp8":
        raise SettingError("--layout applies only to --format nvfp4")
    layers = args.layers or ("all" if args.format == "fp8" else "mlp")
    method: QuantMethod = "fp8" if args.format == "fp8" else args.layout or "modelopt"

    # Imported late, so that --help and a mistyped flag do not wait for torch.
    # Signals are held back meanwhile, because importing torch can swallow a KeyboardInterrupt.
    with StopSignals(signal.SIGINT, *TERMINATING):
        from redline.checkpoint.contents import find_tensors
        from redline.checkpoint.hub import locate
        from redline.checkpoint.output_folder import refuse_occupied
        from redline.checkpoint.quantize import quantize_checkpoint
        from redline.checkpoint.weight_index import WeightIndex
        from redline.models.load import match_weights

    refuse_occupied(args.out)
    shape = read_shape(locate(args.model, weights=False, revision=args.revision))
    folder = locate(args.model, revision=args.revision)
    index = WeightIndex(find_tensors(folder, shape))
    weights = match_weights(shape, index)
    written = quantize_checkpoint(folder, index, weights, args.out, method, _LAYERS[layers])

    source_bytes = sum(tensor.nbytes for tensor in index.tensors.values())
    if args.json:
        result = {
            "format_version": 1,
            "model": args.model,
            "out": str(args.out),
            "format": args.format,
            "layout": None if method == "fp8" else method,
            "layers": layers,
            "quantized_matrices": written.matrices,
            "source_bytes": source_bytes,
            "weight_bytes": written.weight_bytes,
        }
        print_json(result)
    else:
        print_text(
            f"Wrote {args.out}: {written.matrices:,} matrices in {args.format.upper()}, "
            f"{decimal(source_bytes)} -> {decimal(written.weight_bytes)}.\n"
            f"Serve it with: redline serve {shlex.quote(str(args.out))}"
        )
    return 0
