import json

import pytest

from redline.cli.main import main

STATUSES = {"clean": 0, "corrupt": 1, "inconclusive": 3}
SHORT = "--conversations", 1, "--long-context", 400, "--tokens", 1, "--max-concurrency", 4


@pytest.fixture
def verify(capsys, tmp_path):
    """The result of `redline verify`. It is a short run, unless later flags say otherwise."""

    def verify(server, *flags, base=SHORT):
        words = [
            getattr(server, "url", server),
            "--seed",
            1,
            *base,
            "--findings",
            tmp_path,
            *flags,
            "--json",
        ]
        status = main(["verify", *map(str, words)])
        out, err = capsys.readouterr()
        assert out, err
        result = json.loads(out)
        assert status == STATUSES[result["verdict"]]
        return result | {
            "kinds": {finding["kind"]: finding for finding in result["findings"]},
            "codes": {warning["code"] for warning in result["warnings"]},
            "notes": err,
        }

    return verify
