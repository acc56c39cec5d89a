import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.interface_cases import CASES


@pytest.mark.slow
@pytest.mark.parametrize("mtp", [False, True])
def test_every_interface_gives_a_whole_stream_beside_others(mtp):
    """The benchmark raises unless each timed stream has all its tokens. Speed is not judged."""
    command = [sys.executable, "-m", "benchmarks.interfaces", "--simulated", "--loads", "3x100"]
    command += ["--seconds", "0.05", *["--mtp"] * mtp]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "The slowest case takes" in ended.stdout, ended.stderr
    names = [line.split(" | ")[2] for line in ended.stdout.splitlines() if line.startswith("| 3 ")]
    assert names == [name for name, case in CASES.items() if case.drafts_fit or not mtp]
