import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from redline.checkpoint.dummy import DummyWeights
from redline.engine.frontend.images import sources
from redline.engine.frontend.images.decoding import count_tokens, decode
from redline.engine.frontend.images.sources import BadImage, ImageFile, Url, source_in
from redline.models.vision_tower import VisionTower
from redline.spec.model_config import read_shape
from tests.pictures import (
    QWEN_TOWER,
    SEEING,
    base64_of,
    bombs,
    data_url,
    file_of,
    image_processor,
    picture,
    png_chunk,
)

UNSCALED = replace(QWEN_TOWER, min_pixels=1)


def pixels_of(data, spec=UNSCALED):
    rows, _, pixels = decode(data, spec)
    return np.frombuffer(pixels, np.uint8).reshape(rows * spec.token_side, -1, 3)


def rotated(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return file_of(picture(90, 41), format, exif=exif)


FILES = {
    "png": file_of(picture(333, 141)),
    "tiny png": file_of(picture(1, 3)),
    "narrow png": file_of(picture(2, 399)),
    "grey png": file_of(picture(50, 60).convert("L")),
    "one-bit png": file_of(picture(50, 60).convert("1")),
    "palette png": file_of(picture(50, 60).convert("P")),
    "opaque rgba png": file_of(picture(50, 60).convert("RGBA")),
    "jpeg": file_of(picture(70, 50), "JPEG"),
    "progressive jpeg": file_of(picture(70, 50), "JPEG", progressive=True),
    "grey jpeg": file_of(picture(70, 50).convert("L"), "JPEG"),
    "cmyk jpeg": file_of(picture(70, 50).convert("CMYK"), "JPEG"),
    "webp": file_of(picture(70, 50), "WEBP"),
    "animated gif": file_of(picture(70, 50), "GIF", append_images=[picture(70, 50, 1)]),
    **{f"jpeg turned {n}": rotated(n, "JPEG") for n in range(2, 9)},
    **{f"{format} turned 6": rotated(6, format) for format in ("PNG", "WEBP")},
}


def test_pixel_values_and_token_counts_are_transformers(tiny_model):
    from transformers.image_utils import load_image

    shape, cpu = read_shape(tiny_model(SEEING)), torch.device("cpu")
    tower = VisionTower(shape.vision, DummyWeights(shape, cpu, 0).tensor, cpu)
    for name, data in FILES.items():
        theirs = image_processor(tiny_model(SEEING))(load_image(data_url(data)))
        _, rows, columns = np.asarray(theirs["image_grid_thw"])[0] // 2
        assert decode(data, shape.vision)[:2] == (rows, columns), name
        assert count_tokens(data, shape.vision) == rows * columns, name
        ours = tower.pixel_values(tower.patches(torch.tensor(pixels_of(data, shape.vision))))
        np.testing.assert_array_equal(ours, theirs["pixel_values"], name)


def test_any_size_is_scaled_as_transformers_does_and_within_the_budget():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rng = random.Random(0)
    for _ in range(5000):
        least, most = sorted(int(2 ** rng.uniform(0, 26)) for _ in range(2))
        spec = replace(QWEN_TOWER, min_pixels=least, max_pixels=most)
        short = int(2 ** rng.uniform(0, 13))
        sides = rng.sample([short, int(short * 200 ** rng.choice([rng.random(), 1]))], 2)
        rows, columns = spec.grid_of(*sides)
        assert (32 * rows, 32 * columns) == smart_resize(*sides, 32, least, most)
        assert 0 < rows * columns <= spec.most_tokens(2**30)
    assert QWEN_TOWER.grid_of(1080, 1920) == (34, 60)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")]
)
def test_black_lines_on_a_transparent_ground_are_seen_on_white(mode, format):
    drawing = Image.new("RGBA", (64, 32), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (0, 0, 32, 32))
    pixels = pixels_of(file_of(drawing.convert(mode), format, lossless=True))
    assert (pixels[:, :32] == 0).all() and (pixels[:, 32:] == 255).all()


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    levels = np.arange(32 * 32, dtype=np.uint16).reshape(32, 32) * 64
    assert (pixels_of(file_of(Image.fromarray(levels))) == levels[..., None] // 256).all()


def test_broken_exif_data_only_means_no_rotation():
    image = picture(64, 32)
    assert (pixels_of(file_of(image, exif=b"Exif\0\0II*\0\xff\xff\xff")) == np.array(image)).all()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        *((data, "67,108,864 pixels") for data in bombs().values()),
        (file_of(picture(1, 201)), "a side may be 200 times the other"),
        (file_of(picture(9, 9), "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (b"<svg/>", "not a PNG, JPEG, WebP or GIF"),
        (FILES["jpeg"] + b"\xff\xda" * 500, "over 500 scans"),
        (FILES["png"][:33] + png_chunk(b"zzZz") * 2**16, "over 65536 chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_checked_from_the_header(data, problem):
    with pytest.raises(BadImage, match=problem):
        count_tokens(data, QWEN_TOWER)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_decoded_to_its_counted_size_or_refused():
    rng, spec, outcomes = random.Random(0), replace(UNSCALED, max_pixels=2**14), set()
    files = [data for data in FILES.values() if len(data) < 20000]
    for _ in range(300):
        data = bytearray(rng.choice(files))
        for _ in range(rng.randrange(4)):
            data[rng.randrange(min(len(data), rng.choice([60, 20000])))] = rng.randrange(256)
        data = bytes(data[: rng.choice([None, rng.randrange(len(data))])])
        try:
            rows, columns, pixels = decode(data, spec)
        except BadImage:
            outcomes.add("refused")
            continue
        outcomes.add("decoded")
        assert rows * columns == count_tokens(data, spec) == len(pixels) // (3 * 32 * 32)
    assert outcomes == {"refused", "decoded"}


def test_every_clients_spelling_gives_the_file(monkeypatch):
    monkeypatch.setattr(sources, "_BASE64_PIECE", 7)
    data = FILES["webp"]
    text, url = base64_of(data), data_url(data)
    wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    for value in [
        *(data, text, url, wrapped, text.rstrip("=").replace("+", "-").replace("/", "_")),
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"type": "image", "data": text, "mimeType": "image/png"},
        {"type": "file", "file": {"file_data": url}},
    ]:
        assert source_in(value).read() == data
    assert source_in({"source": {"type": "url", "url": "https://a/b"}}) == Url("https://a/b")


def test_no_local_file_is_read_and_no_huge_one_decoded(tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILES["png"])
    for value in str(path), path.as_uri(), {"url": str(path)}:
        assert "no local file is ever read" in str(source_in(value))
    assert isinstance(source_in(path), BadImage)
    assert "over the limit of 20 MiB" in str(source_in(bytes(20 * 2**20 + 1)))
    with pytest.raises(BadImage, match="not valid Base64"):
        ImageFile.of("abcdé").read()
