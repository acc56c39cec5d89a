"""Seeded images, prompts that hold them, and what transformers makes of both."""

import base64
import io
import struct
import zlib
from functools import cache

import numpy as np
from PIL import Image

from redline.spec.vision import VisionSpec

SEEING, QWEN4_SEEING = "qwen3_5_vision", "qwen4_exp_vision"
START, END, TOKEN = 259, 260, 261
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
# fmt: off
QWEN_TOWER = VisionSpec(  # as in Qwen3.5-122B
    prefix="model.visual.", depth=27, width=1152, mlp_width=4304, heads=16, out_width=3072,
    patch=16, merge=2, frames=2, table_side=48, theta=1e4, axis_pairs=(11, 10), token=248056,
    start_token=248053, end_token=248054, min_pixels=2**16, max_pixels=2**24, mean=(0.5,) * 3,
    std=(0.5,) * 3,
)
# fmt: on


def picture(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(noise)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def prompt_of(*parts, seed=0):
    """A number is so many random tokens. Returns the ids, with one for an image, and the images."""
    rng, ids = np.random.default_rng(seed), []
    for part in parts:
        ids += rng.integers(0, 256, part).tolist() if isinstance(part, int) else [START, TOKEN, END]
    return ids, [part for part in parts if not isinstance(part, int)]


@cache
def image_processor(folder):
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil.from_pretrained(folder)


@cache
def reference_model(folder):
    import torch
    from transformers import AutoModelForImageTextToText

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)


def expanded(folder, ids, images):
    """The ids with as many tokens for each image as transformers' processor gives it."""
    grids = image_processor(folder)(images)["image_grid_thw"]
    counts = iter((np.prod(grid) // 4).item() for grid in np.asarray(grids))
    return [each for id in ids for each in [id] * (next(counts) if id == TOKEN else 1)]


def reference_logprobs(folder, ids, images, reply=()):
    """The logprob of every token but the first, of the prompt and then of the reply."""
    import torch

    prompt = expanded(folder, ids, images)
    tokens = torch.tensor([[*prompt, *reply]])
    is_image = torch.tensor([[id == TOKEN for id in prompt] + [False] * len(reply)])
    inputs = image_processor(folder)(images, return_tensors="pt")
    with torch.no_grad():
        result = reference_model(folder)(
            tokens, mm_token_type_ids=is_image.int(), use_cache=False, **inputs
        )
    return result.logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).flatten().tolist()


def png_chunk(kind, data=b""):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))


def bombs():
    """Small files that claim gigabytes of pixels, by name."""

    def png(side, *chunks):
        header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0))
        rows = png_chunk(b"IDAT", zlib.compress(bytes(2**22)))
        return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, rows, png_chunk(b"IEND")])

    frame = png_chunk(b"fcTL", struct.pack(">5I2H2B", 0, 60000, 60000, 0, 0, 1, 1, 1, 0))
    small = picture(16, 16)
    jpeg, gif, webp = file_of(small, "JPEG"), file_of(small, "GIF"), file_of(small, "WEBP")
    sizes = jpeg.index(b"\xff\xc0") + 5
    return {
        "png": png(60000),
        "png just over the limit": png(8193),
        "animated png": png(60000, png_chunk(b"acTL", struct.pack(">II", 2, 0)), frame),
        "jpeg": jpeg[:sizes] + struct.pack(">HH", 60000, 60000) + jpeg[sizes + 4 :],
        "gif": gif[:6] + struct.pack("<HH", 60000, 60000) + gif[10:],
        "webp": webp[:26] + struct.pack("<HH", 16383, 16383) + webp[30:],
    }
