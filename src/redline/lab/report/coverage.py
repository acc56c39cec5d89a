"""Lays out a verification's coverage chart: a band for each bucket, and a bar for each batch."""

import math
from collections import defaultdict

from redline.lab.report.axes import from_zero
from redline.lab.report.charts import Block, Chart
from redline.lab.verify.result import Level, Result

_WIDTH, _HEIGHT = 1040, 260
_BOX = 66, 26, _WIDTH - 8, _HEIGHT - 46
_WIDEST_BAR, _LEAST_HEIGHT, _LABEL_WIDTH = 34, 3, 34


def coverage_chart(result: Result) -> Chart | None:
    """Gives all buckets the same width, so that the small ones are visible too."""
    if not result.buckets:
        return None
    left, top, right, bottom = _BOX
    axis = from_zero([8, *(level.compared for level in result.levels)])
    width = (right - left) / len(result.buckets)
    levels = defaultdict(list)
    for level in result.levels:
        levels[level.bucket].append(level)
    bands, bars, labelled = [], [], -math.inf
    for index, bucket in enumerate(result.buckets):
        x, name = left + index * width, str(bucket.size or "past")
        label = name * (index % math.ceil(_LABEL_WIDTH / width) == 0)
        tooltip = f"{f'Bucket {name}' if bucket.size else 'Past the last bucket'}: {bucket.state}"
        bands.append(Block(x, top, width, bottom - top, bucket.state, label, tooltip))
        own = levels.pop(bucket.size, [])
        for position, level in enumerate(own):
            spacing = width / len(own)
            centre, thick = x + (position + 0.5) * spacing, min(spacing * 0.7, _WIDEST_BAR)
            height = max(axis.share(level.compared) * (bottom - top), _LEAST_HEIGHT)
            label = str(level.target) * (centre - labelled >= 8 * len(str(level.target)) + 2)
            labelled = centre if label else labelled
            corner = centre - thick / 2, bottom - height
            bars.append(Block(*corner, thick, height, level.state, label, _tooltip(level)))
    ticks = [(round(bottom - axis.share(n) * (bottom - top), 1), f"{n:,.0f}") for n in axis.ticks]
    titles = "Answers compared at each batch size", "Decode batch", "Answers compared"
    return Chart(*titles, _WIDTH, _HEIGHT, _BOX, [], ticks, [], bands, bars)


def _tooltip(level: Level) -> str:
    counts = f"{level.compared:,} compared, {level.corrupted:,} corrupt"
    return f"Batch {level.target}: {level.state}; reached {level.batch}, {counts}"
