"""Measures what a screenshot adds to a conversation, with random weights.

    python -m benchmarks.images [--model Qwen3.5-122B-A10B] [--weights nvfp4] [--size 1920 1080]

Each round caches a new context, and times the first token of a turn with and without a screenshot
that the server has never seen. The turn after it is compared with one that follows as many tokens
of text. Then a stream runs beside new screenshots. Last, text alone is timed with the vision tower
and with --language-only. Every figure is a median.
"""

import base64
import io
import itertools
import json
import random
import shlex
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from PIL import Image, ImageDraw

from benchmarks.harness.kernel_timing import parser
from benchmarks.harness.servers import (
    REDLINE,
    Runs,
    Server,
    finish,
    model_folders,
    run_servers,
    serving,
)
from benchmarks.harness.shapes import HYBRID, add_model_options
from redline.lab.client.request_format import RequestFormat
from redline.spec.model_config import read_shape

_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
_TURN_TOKENS, _STREAM_TOKENS = 40, 256
_LABELS = {
    "text_turn": "first token of a text turn",
    "image_turn": "first token of a turn with a screenshot",
    "after_image": "first token of the turn after it",
    "after_text": "first token after as many tokens of text",
    "longest_pause": "a stream's longest pause beside a screenshot",
    "prefill": "text alone: first token of the context",
    "decode": "text alone: each further token",
}


def screenshot(width: int, height: int, rng: random.Random) -> str:
    """A PNG of text in panels, with a photograph-like noisy corner, as a data URL."""
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    for left in range(0, width, 480):
        draw.rectangle((left, 0, left + 480, height), tuple(rng.choices(range(200, 256), k=3)))
        for top in range(0, height, 16):
            draw.text((left + 8, top), rng.randbytes(rng.randrange(36)).hex(), "black")
    corner = width // 4, height // 4
    image.paste(Image.frombytes("RGB", corner, rng.randbytes(3 * corner[0] * corner[1])))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def add_tower(folder: Path, depth: int) -> None:
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] = _TOWER | {"depth": depth, "out_hidden_size": config["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))


class Session:
    """Sends token ids and images to one server."""

    def __init__(self, client: httpx.Client, folder: Path, size: tuple[int, int]) -> None:
        self._client, self._size, self._rng = client, size, random.Random(0)
        vision = read_shape(folder).vision
        assert vision
        self._placeholder = [vision.start_token, vision.token, vision.end_token]
        rows, columns = vision.grid_of(size[1], size[0])
        self._image_tokens = rows * columns + 2

    def text(self, tokens: int) -> list[int]:
        return self._rng.choices(range(10, 256), k=tokens)

    def first_token(self, ids: list[int], *images: str) -> float:
        body = self._body(ids, 1, image_data=images)
        began = time.perf_counter()
        self._client.post("/generate", content=body).raise_for_status()
        return time.perf_counter() - began

    def stream(self, tokens: int) -> Iterator[float]:
        """The time of each event."""
        body = self._body(self.text(_TURN_TOKENS), tokens, stream=True)
        with self._client.stream("POST", "/generate", content=body) as response:
            response.raise_for_status()
            yield from (time.perf_counter() for line in response.iter_lines() if "{" in line)

    def turns(self, context: int) -> dict[str, float]:
        ids, image, seconds = self.text(context), screenshot(*self._size, self._rng), {}
        self.first_token(ids)
        ids += self.text(_TURN_TOKENS)
        seconds["text_turn"] = self.first_token(ids)
        ids += self._placeholder + self.text(_TURN_TOKENS)
        seconds["image_turn"] = self.first_token(ids, image)
        seconds["after_image"] = self.first_token(ids + self.text(_TURN_TOKENS), image)
        ids = self.text(context + 2 * _TURN_TOKENS + self._image_tokens)
        self.first_token(ids)
        return seconds | {"after_text": self.first_token(ids + self.text(_TURN_TOKENS))}

    def longest_pause(self) -> float:
        image, events = screenshot(*self._size, self._rng), self.stream(4 * _STREAM_TOKENS)
        times = list(itertools.islice(events, 4))
        with ThreadPoolExecutor(1) as pool:
            turn = pool.submit(self.first_token, self._placeholder, image)
            for moment in events:
                times.append(moment)
                if turn.done():
                    break
            turn.result()
        events.close()
        return max(after - before for before, after in itertools.pairwise(times))

    def text_alone(self, context: int) -> dict[str, float]:
        prefill = self.first_token(self.text(context))
        first, *_, last = self.stream(_STREAM_TOKENS)
        return {"prefill": prefill, "decode": (last - first) / (_STREAM_TOKENS - 1)}

    def _body(self, ids: list[int], tokens: int, stream: bool = False, **fields: Any) -> bytes:
        form = RequestFormat(base_url=str(self._client.base_url), api="generate", stream=stream)
        return json.dumps(form.body(ids, tokens, fields)).encode()


def report(runs: Runs) -> list[str]:
    lines = []
    for name, run in runs.items():
        ms = run.get("milliseconds", {})
        lines += [f"{name:16}{_LABELS[key]:46}{value:9.2f} ms" for key, value in ms.items()]
        if "image_turn" in ms:
            added, later = ms["image_turn"] - ms["text_turn"], ms["after_image"] - ms["after_text"]
            lines += [f"A screenshot adds {added:.0f} ms to its turn, and {later:.1f} to the next."]
    return lines


def main() -> None:
    arguments = parser(__doc__, peers=False)
    add_model_options(arguments)
    arguments.set_defaults(model=HYBRID, weights="nvfp4")
    arguments.add_argument("--layers", type=int, help="default: all")
    arguments.add_argument("--tower-layers", type=int, default=_TOWER["depth"])
    arguments.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("W", "H"))
    arguments.add_argument("--context", type=int, default=8192, help="tokens before the image")
    arguments.add_argument("--rounds", type=int, default=7, help="after one to warm up")
    arguments.add_argument("--flags", default="", help="more flags for Redline")
    options = arguments.parse_args()

    def run(server: Server, results: dict[str, Any]) -> None:
        with serving(server.module, folders.ours, server.flags) as client:
            session, rounds = Session(client, folders.ours, options.size), []
            for _ in range(1 + options.rounds):
                rounds.append(session.text_alone(options.context))
                if "--language-only" not in server.flags:
                    rounds[-1] |= session.turns(options.context)
                    rounds[-1]["longest_pause"] = session.longest_pause()
        results["milliseconds"] = {
            key: 1e3 * statistics.median(each[key] for each in rounds[1:]) for key in rounds[0]
        }

    flags = shlex.split(options.flags)
    kinds = {"With the tower": "--enable-multimodal", "Language only": "--language-only"}
    with model_folders(options) as folders:
        add_tower(folders.ours, options.tower_layers)
        runs = run_servers([Server(n, REDLINE, [*flags, own]) for n, own in kinds.items()], run)
    what = {name: vars(options)[name] for name in ("model", "layers", "weights", "size", "context")}
    title = f"{options.layers or 'All'} layers of {options.model}, random {options.weights} weights"
    finish(options, what, runs, [title, *report(runs)])


if __name__ == "__main__":
    main()
