"""`redline selftest`: check every kernel on this GPU, or the links between several."""

import math
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from redline import __version__
from redline.cli.gpu import open_gpu
from redline.cli.parser import CommandParser
from redline.cli.values import user_path
from redline.lab.io.tables import print_json
from redline.spec.errors import SettingError

if TYPE_CHECKING:
    from redline.kernels.selftest.results import Result

_COLUMNS = "{:<38}{:>9}{:>9}  {:<19}"


def _parser() -> CommandParser:
    parser = CommandParser(
        "selftest",
        "Check each GPU kernel against its reference, and that a token's bits do not "
        "depend on its batch. With --gpus, check the links between GPUs instead. Exits with 1 if a "
        "check fails.",
    )
    parser.add_argument("--short", action="store_true", help="small sizes, as at a first start")
    parser.add_argument("--base-gpu-id", type=int, default=0, metavar="N", help="which GPU")
    add = parser.add_argument_group("links").add_argument
    add("--gpus", type=int, metavar="N", help="how many, from --base-gpu-id on")
    add("--gpu-id-step", type=int, metavar="N", help="between them; 0 puts all ranks on one GPU")
    add("--device", choices=["cuda", "cpu"], help="cpu checks processes that exchange by gloo")
    add("--output", "-o", type=user_path, metavar="FILE", help="for `redline plan --link`")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    if args.gpus is not None:
        from redline.cli.selftest_links import check_machine

        if args.short:
            raise SettingError("--short is for the kernels' checks, which --gpus does not run")
        return check_machine(args)
    if args.output or args.device or args.gpu_id_step is not None:
        raise SettingError("--output, --device and --gpu-id-step need --gpus")
    console = Console(stderr=args.json, highlight=False, markup=False, soft_wrap=True)
    results = []
    with open_gpu(args.base_gpu_id) as kernels:
        from redline.kernels.selftest.checks import CHECKS
        from redline.kernels.selftest.results import FULL, SHORT
        from redline.kernels.selftest.run import compile_checks, run_checks

        card, sizes = kernels.runtime.card, SHORT if args.short else FULL
        capability = "{}.{}".format(*card.capability)
        console.print(f"{card.name}, compute capability {capability}")
        with console.status("Compiling the kernels") as status:
            compile_checks(kernels, sizes, CHECKS)
            status.update("Checking")
            header = _COLUMNS.format("Kernel", "Error", "Limit", "Bits across batches")
            console.print(header, style="bold")
            for result in run_checks(kernels, sizes, CHECKS):
                results.append(result)
                console.print(_row(result))

    failed = sum(not result.passed for result in results)
    console.print(
        f"{failed} of {len(results)} checks failed."
        if failed
        else f"All {len(results)} checks passed."
    )
    if args.json:
        document = {
            "format_version": 1,
            "version": __version__,
            "card": card.name,
            "capability": capability,
            "short": args.short,
            "passed": not failed,
            "checks": [_entry(result) for result in results],
        }
        print_json(document)
    return 1 if failed else 0


def _row(result: "Result") -> Text:
    bits = "same" if result.same_bits else "differ"
    figures = _COLUMNS.format(result.name, f"{result.error:.1e}", f"{result.limit:.0e}", bits)
    return Text.assemble(figures, ("  ok", "green") if result.passed else ("  FAILED", "bold red"))


def _entry(result: "Result") -> dict[str, Any]:
    error = result.error if math.isfinite(result.error) else None  # JSON has no NaN
    return result._asdict() | {"error": error, "passed": result.passed}
