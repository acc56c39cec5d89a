"""Identifies everything that fixes the bits of a cached KV page. Needs no torch.

Pages may pass between two servers, or between two runs, only if their fingerprints are equal. A
fingerprint depends on no path and no file date, and not on how the tensors are split into files.

A checkpoint of up to 64 MiB is hashed whole. A larger one is sampled: every tensor, and every
expert of a stacked tensor, gives at least one window of 1 KiB. So a matrix that was replaced,
retrained, rescaled or requantized shows. The fingerprint can miss:

- a change to a few values of a larger matrix, such as one edited row or a flipped bit;
- a file that changes between the fingerprint and the load;
- two builds of Redline that have the same version number.
"""

import hashlib
import importlib.metadata
import os
import platform
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec

import redline
from redline.checkpoint.shards import StoredTensor
from redline.spec.errors import CheckpointError
from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import layout_of
from redline.spec.settings.table import Settings
from redline.spec.shape import ModelShape

# Each entry has the name under which an error shows it, so that a difference can be explained.
Fingerprint = dict[str, str]

WEIGHTS = "the weights"

_WINDOW_BYTES = 1024
_WINDOWS = 1 << 16  # shared among the matrices; a model with more matrices reads one from each
_SMALL_TENSOR_BYTES = 1 << 14  # norms, biases and FP8 scales are this small, and are read whole
_DIGITS = 32


def fingerprint_of(
    shape: ModelShape, settings: Settings, gpu: Gpu | None, tensors: Mapping[str, StoredTensor]
) -> Fingerprint:
    """`tensors` are those that the model loads. Dummy weights have none."""
    layout = layout_of(settings)
    # The fields that are reset here have entries of their own, which say more than a hash.
    config = msgspec.structs.replace(shape, drafts=0, uses_draft_head=False, dense_format="stored")
    vision = shape.loaded_vision
    config = msgspec.structs.replace(config, uses_vision=False, vision=vision, why_no_vision="")
    config = msgspec.structs.replace(config, rounds_draft_head=False)  # it changes only drafts
    config = msgspec.structs.replace(config.with_rounded_draft_cache(), fp8_prompts=False)
    is_dummy = settings.load_format == "dummy"
    device = "cuda {}.{}".format(*gpu.capability) if gpu else f"cpu {platform.machine()}"
    return {
        "Redline's version": redline.__version__,
        "--language-only": str(not shape.uses_vision),  # first, since it also changes the config
        "the model's config": hashlib.sha256(msgspec.msgpack.encode(config)).hexdigest()[:_DIGITS],
        "--device": device,
        "--dtype": settings.dtype,
        "--dense-format": settings.dense_format,
        "--prompt-activations": settings.prompt_activations,
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "--speculative-algorithm": str(settings.speculative_algorithm),
        "--speculative-num-steps": str(settings.speculative_num_steps),
        "--tp-size": str(layout.tp),
        "--ep-size": str(layout.ep),
        "--pp-size": str(layout.pp),
        "the ranks that share a KV cache": str(layout.attention_ranks),
        WEIGHTS: _dummy_weights(settings, gpu) if is_dummy else weights_digest(tensors),
    }


def cache_identity(
    fingerprint: Fingerprint,
    settings: Settings,
    hardware: Hardware,
    tensors: Mapping[str, StoredTensor],
) -> str:
    """A hash for pages that outlive the server. It also covers what a fingerprint can miss.

    That is Redline's own source, the compilers, the exact device, and the files' dates if the
    weights were only sampled.
    """
    package = Path(redline.__file__).parent
    sources = sorted(p for p in package.rglob("*") if p.suffix in (".py", ".cu", ".cuh"))
    digest = hashlib.sha256()
    for path in sources:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    files = [] if _is_small(tensors) else sorted({tensor.path for tensor in tensors.values()})
    if settings.device == "cuda":
        nvrtc = hardware.software.nvrtc if hardware.software else None
        device: object = hardware.gpus[settings.base_gpu_id].name, nvrtc
    else:
        from llvmlite import binding  # Numba compiles for all of this CPU's instructions

        device = importlib.metadata.version("numba"), binding.get_host_cpu_features().flatten()
    facts = (
        fingerprint,
        device,
        importlib.metadata.version("torch"),
        importlib.metadata.version("pillow"),
        [(path.stat().st_size, path.stat().st_mtime_ns) for path in files],
        (settings.oea_baseline, settings.dp_size, settings.nnodes),
    )
    digest.update(msgspec.msgpack.encode(facts))
    return digest.hexdigest()[:_DIGITS]


def difference(ours: Fingerprint, theirs: Fingerprint) -> str | None:
    """The first entry that differs, with both values."""
    for name, value in ours.items():
        if (other := theirs.get(name, "")) != value:
            return f"{name}: {other[:200]!r}, not {value!r}"
    return None


def weights_digest(tensors: Mapping[str, StoredTensor]) -> str:
    """A hash of each tensor's name, type, shape and sampled bytes. Raises CheckpointError."""
    matrices = sum(map(_matrices_in, tensors.values()))
    windows = _WINDOWS if _is_small(tensors) else max(_WINDOWS // matrices, 1)
    by_file = defaultdict[Path, list[str]](list)
    for name, tensor in tensors.items():
        by_file[tensor.path].append(name)
    total = 0  # a sum of the tensors' hashes, so that their order does not matter
    for path, names in by_file.items():
        ranges = [_sampled_ranges(tensors[name], windows) for name in names]
        for name, data in zip(names, _read(path, ranges), strict=True):
            header = msgspec.msgpack.encode((name, tensors[name].dtype, tensors[name].shape))
            total += int.from_bytes(hashlib.sha256(header + data).digest())
    return f"{total % 16**_DIGITS:0{_DIGITS}x}"


def _dummy_weights(settings: Settings, gpu: Gpu | None) -> str:
    """torch's random numbers depend on its version, and on a GPU on the number of SMs."""
    torch = importlib.metadata.version("torch").partition("+")[0]
    device = gpu.name if gpu else "a CPU"
    return f"random from seed {settings.random_seed or 0}, by torch {torch} on {device}"


def _is_small(tensors: Mapping[str, StoredTensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values()) <= _WINDOWS * _WINDOW_BYTES


def _matrices_in(tensor: StoredTensor) -> int:
    """Counts a stack's experts, and their gate and up halves, since a stack may hold both."""
    if len(tensor.shape) != 3:
        return 1
    return max(min(2 * tensor.shape[0], -(-tensor.nbytes // _WINDOW_BYTES)), 1)


def _sampled_ranges(tensor: StoredTensor, windows: int) -> list[tuple[int, int]]:
    """Offsets and lengths: the middle of each of `windows` equal parts of every matrix."""
    count, size = windows * _matrices_in(tensor), tensor.nbytes
    if size <= max(count * _WINDOW_BYTES, _SMALL_TENSOR_BYTES):
        return [(tensor.offset, size)]
    first = tensor.offset + (size // count - _WINDOW_BYTES) // 2
    return [(first + part * size // count, _WINDOW_BYTES) for part in range(count)]


def _read(path: Path, ranges: list[list[tuple[int, int]]]) -> list[bytes]:
    """The bytes of each list of ranges, joined."""
    try:
        with path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            # On a cold disk, this starts all the reads at once. Large ranges need no such help.
            for offset, length in (each for tensor in ranges for each in tensor):
                if length == _WINDOW_BYTES and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
            return [
                b"".join([os.pread(descriptor, length, offset) for offset, length in tensor])
                for tensor in ranges
            ]
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
