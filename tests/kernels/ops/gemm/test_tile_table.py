import pytest

from redline.kernels.ops.gemm import table
from redline.kernels.ops.gemm.table import (
    check_updatable,
    file_name,
    load_tiles,
    read_table,
    update_table,
    user_table,
)
from redline.kernels.ops.gemm.tiles import GemmShape, Output, PrefetchPart, Tile
from redline.spec.errors import SettingError
from tests.kernels.cards import H100, H200, RTX_PRO

# Users have files like this one. Never edit it: it must open in every later release.
VERSION_2 = """\
{"format_version": 2, "card": "NVIDIA H200", "columns": [["format", "output", "rows", "k", \
"tokens", "experts", "choices", "group"], ["wgmma", "warps", "tiles", "tokens", "block_k", \
"stages", "blocks", "turns", "pace", "send", "part"]], "tiles": [
[["fp8", 0, 5120, 2048, 8, 0, 1, 0], [false, 2, 1, 8, 256, 6, 3, 2, 1700, 12, 2]],
[["nvfp4", 1, 1536, 2048, 2048, 128, 8, 128], [true, 8, 2, 128, 64, 5, 1, 1, 0, 8, 0]]
]}
"""
DENSE = GemmShape(format="fp8", output=Output.PLAIN, rows=5120, k=2048, tokens=8)
EXPERTS = GemmShape(
    format="nvfp4", output=Output.GATED, rows=1536, k=2048, tokens=2048, experts=128, choices=8,
    group=128,
)  # fmt: skip
SMALL = Tile(wgmma=False, warps=2, tiles=1, tokens=8, block_k=256, stages=6, blocks=3, turns=2)
LARGE = Tile(wgmma=True, warps=8, tiles=2, tokens=128, block_k=64, stages=5, blocks=1, turns=1)
TILES = {DENSE: SMALL, EXPERTS: LARGE}
PACED = SMALL._replace(pace=1700, send=12, part=PrefetchPart.LAST_STRIPS)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")
    user_table(H200).parent.mkdir(parents=True)
    return user_table(H200)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_2_opens_however_an_editor_saved_it(path, encoding, newline):
    path.write_text(VERSION_2, encoding, newline=newline)
    assert load_tiles(H200) == {DENSE: PACED, EXPERTS: LARGE}


def test_an_update_writes_version_2(path):
    update_table(path, H200, {EXPERTS: LARGE, DENSE: PACED})
    assert path.read_text() == VERSION_2


def test_an_update_keeps_other_gemms_and_replaces_its_own(path):
    path.touch()
    update_table(path, H200, TILES)
    assert read_table(path) == TILES
    update_table(path, H200, {DENSE: SMALL._replace(stages=4)})
    assert read_table(path) == {DENSE: SMALL._replace(stages=4), EXPERTS: LARGE}
    assert list(path.parent.iterdir()) == [path]


def test_an_update_follows_a_link(path, tmp_path):
    path.symlink_to(tmp_path / "kept.json")
    update_table(path, H200, TILES)
    assert path.is_symlink() and read_table(tmp_path / "kept.json") == TILES


def test_the_users_tiles_win_over_the_shipped_ones(path):
    update_table(table.SHIPPED / file_name(H200), H200, TILES)
    update_table(path, H200, {DENSE: SMALL._replace(stages=4)})
    assert load_tiles(H200) == {DENSE: SMALL._replace(stages=4), EXPERTS: LARGE}
    assert load_tiles(H100) == {}


@pytest.mark.parametrize(
    "unfit",
    [
        {EXPERTS: LARGE},
        {EXPERTS: LARGE._replace(wgmma=False, stages=16)},
        {DENSE._replace(tokens=16): SMALL._replace(block_k=0)},
        {DENSE._replace(tokens=16): SMALL._replace(turns=0)},
        {DENSE._replace(tokens=16): SMALL._replace(pace=1)},
        {DENSE._replace(tokens=16): SMALL._replace(send=-1)},
        {DENSE._replace(format="fp32"): SMALL},
    ],
)
def test_a_tile_that_cannot_run_is_dropped_with_a_warning(path, caplog, unfit):
    update_table(user_table(RTX_PRO), RTX_PRO, {DENSE: SMALL} | unfit)
    assert load_tiles(RTX_PRO) == {DENSE: SMALL}
    assert "1 tiles cannot run on this card" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format_version": 3, "tiles": {}}', "format version 3; this release reads only 2"),
        (VERSION_2.replace(": 2,", ": 1,").encode(), "format version 1"),
        (VERSION_2.encode()[:-20], "truncated"),
        (VERSION_2.replace("256", '"256"').encode(), r"Expected `int`.*tiles\[0\]"),
        (b'{"hidden_size": 2048}', "format_version"),
        (bytes(range(1, 256)), "not a readable tuning table"),
        (b'{"a":' + b"[" * 100_000, "not a readable tuning table"),
        (b" " * (2**24 + 1), "over 16 MiB"),
    ],
    ids=["newer", "older", "cut", "mistyped", "other", "binary", "deep", "huge"],
)
def test_a_bad_table_is_passed_over_in_serving_and_never_overwritten(path, caplog, content, cause):
    path.write_bytes(content)
    assert load_tiles(H200) == {}
    assert str(path) in caplog.text
    with pytest.raises(SettingError, match=cause):
        update_table(path, H200, TILES)
    assert path.read_bytes() == content


def test_the_check_finds_what_would_stop_an_update(path):
    check_updatable(path, H200)
    assert not any(path.parent.iterdir())
    path.write_text(VERSION_2)
    for target, cause in (
        (path, "is the table of 'NVIDIA H200'"),
        (path.parent, "is not a file"),
        (path / "table.json", "could not write"),
    ):
        with pytest.raises(SettingError, match=cause):
            check_updatable(target, H100)
