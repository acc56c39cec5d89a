"""Runs the short self-test at the first start on a type of GPU that we have not tested."""

import hashlib
import logging
import re
from pathlib import Path

from redline.kernels.cuda.compiler import SOURCES
from redline.kernels.cuda.runtime import Card
from redline.kernels.disk_cache import cache_folder, read_cached, write_cached
from redline.kernels.gpu import GpuKernels
from redline.kernels.selftest.checks import Check, checks_for
from redline.kernels.selftest.results import SHORT
from redline.kernels.selftest.run import compile_checks, run_checks
from redline.spec.errors import EngineError
from redline.spec.shape import ModelShape

_PROVEN_CAPABILITY, _PROVEN_NAMES = (9, 0), re.compile(r"\bH[12]00\b")
_NAMED_FAILURES = 3
_log = logging.getLogger(__name__)


def check_new_card(kernels: GpuKernels, shape: ModelShape) -> None:
    """Raises EngineError if a kernel is wrong. A pass holds until the kernels' sources change."""
    card = kernels.runtime.card
    if card.capability == _PROVEN_CAPABILITY and _PROVEN_NAMES.search(card.name):
        return
    checks = checks_for(shape)
    record = _record(card, checks)
    if read_cached(record):
        return
    _log.info("Checking the kernels on %s. This is done once.", card.name)
    compile_checks(kernels, SHORT, checks)
    failed = [result.name for result in run_checks(kernels, SHORT, checks) if not result.passed]
    if failed:
        more = f" and {len(failed) - _NAMED_FAILURES} more" if failed[_NAMED_FAILURES:] else ""
        raise EngineError(
            f"the self-test failed on {card.name}: {'; '.join(failed[:_NAMED_FAILURES])}{more}; "
            "see `redline selftest`, or serve with --device cpu"
        )
    write_cached(record, f"{card.name}\n".encode())


def _record(card: Card, checks: list[Check]) -> Path:
    digest = hashlib.sha256(" ".join([card.name, *(each.__name__ for each in checks)]).encode())
    for path in sorted(SOURCES.rglob("*")):
        # The Python files choose variants and pack weights.
        if path.suffix in (".cu", ".cuh", ".py"):
            digest.update(path.read_bytes())
    return cache_folder() / "selftest" / f"passed-{digest.hexdigest()[:32]}"
