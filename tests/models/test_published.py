"""The published checkpoints' listings hold exactly the tensors that the models read."""

import re
from pathlib import Path

import pytest

from redline.checkpoint.layout import Layout
from redline.checkpoint.shards import StoredTensor, list_tensors
from redline.models.load import match_weights
from redline.spec.model_config import read_shape


def expand(pattern):
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    choices = braces[1].split(",")
    if ".." in braces[1]:
        first, last = map(int, braces[1].split(".."))
        choices = range(first, last + 1)
    ends = expand(pattern[braces.end() :])
    return [f"{pattern[: braces.start()]}{choice}{end}" for choice in choices for end in ends]


def read_listing(path):
    rows = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    return {
        name: StoredTensor(Path("listed"), dtype, tuple(map(int, re.findall(r"\d+", shape))), 0, 0)
        for pattern, dtype, shape, _ in rows[1:]
        for name in expand(pattern)
    }


@pytest.mark.parametrize(
    ("name", "count", "format"),
    [("Qwen3-30B-A3B", 18867, "bf16"), ("Qwen3-30B-A3B-FP8", 37491, "fp8")],
)
def test_qwen3_30b_is_read_whole_in_the_declared_formats(shared_configs, name, count, format):
    layout = Layout(read_listing(shared_configs / name / "tensors.reconstructed.tsv"))
    shape = read_shape(shared_configs / name)
    wanted = match_weights(shape, layout)
    assert len(layout.tensors) == count
    assert round(wanted.size / 1e8) == 305
    assert (shape.attention_format, shape.expert_format) == (format, format)
    formats = {(spec.role, layout.matrices(spec)[0].format) for spec in wanted.matrices}
    plain = {("router", "bf16"), ("head", "bf16")}
    assert formats == plain | {("attention", format), ("experts", format)}


def test_real_granite_is_read_whole(granite):
    shape = read_shape(granite)
    wanted = match_weights(shape, Layout(list_tensors(granite)))
    assert wanted.size - shape.vocab * shape.hidden == 1_334_628_352  # the tied head counts twice
