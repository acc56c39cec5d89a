"""The compile-time parameters of axes.cuh. `ops/attention/gpu.py` launches rope.cu."""

from redline.kernels.batch import Tables


def axes_defines(tables: Tables) -> dict[str, int]:
    if not (images := tables.images):
        return {}
    rows, columns = images.axis_pairs
    return {"IMAGE_SLOTS": images.entries.shape[1], "ROW_PAIRS": rows, "COLUMN_PAIRS": columns}
