"""`python -m redline.bench_serving`: `redline bench`, with the defaults of SGLang's script."""

import argparse
import sys

from redline.cli.main import main


def _with_defaults(argv: list[str]) -> list[str]:
    """Puts bench_serving's defaults before the flags, so that a script measures the same load."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dataset-name", nargs="?", const="")
    parser.add_argument("--dataset-path", nargs="?")
    parser.add_argument("--backend", nargs="?", default="sglang", const="")
    given, _ = parser.parse_known_args(argv)
    dataset = given.dataset_name or ("sharegpt" if given.dataset_path else "random")
    defaults = ["--request-rate", "inf"]
    if dataset != "generated-shared-prefix":
        defaults += ["--num-prompts", "1000"]
    if dataset.startswith("random"):
        defaults += ["--random-range-ratio", "0"]
    # A user who replaces "sglang" with "redline" in a script also changes `--backend sglang-oai`.
    return [*defaults, *argv, "--backend", given.backend.replace("redline", "sglang")]


if __name__ == "__main__":
    sys.exit(main(["bench", *_with_defaults(sys.argv[1:])]))
