"""Small pieces of real models, made once and kept in pytest's cache.

They can be made on one machine and copied to a GPU machine that cannot reach the hub:
`python -m tests.real_weights .pytest_cache/d/real-weights`.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from redline.checkpoint.hub import locate
from redline.checkpoint.rounding import to_fp8, to_nvfp4
from redline.cli.main import main
from redline.kernels.formats import Matrix

LAYER = 12
PROJECTIONS = "gate", "up", "down"
FIELDS = "values", "scales", "global_scales"
TEXT = (
    "The lighthouse keeper climbed 114 steps each evening, trimmed the wick, and wrote the wind's "
    "direction in a ledger. def mean(xs): return sum(xs) / len(xs). Warum ist der Himmel blau? "
    "Because short wavelengths scatter more, as Rayleigh showed in 1871."
)


def smollm_nvfp4(root):
    folder = root / "smollm-nvfp4"
    if not folder.exists():
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        assert main(["quantize", model, str(folder), "--format", "nvfp4", "--layers", "all"]) == 0
    return folder


def granite_layer(root, form):
    """One expert layer's matrices; and its router, real input and output in transformers' fp32."""
    if not (root / "granite-signals.safetensors").exists():
        record_granite_layer(root)
    tensors = load_file(root / f"granite-{form}.safetensors")
    matrices = [
        Matrix(form, *(tensors.get(f"{name}.{field}") for field in FIELDS)) for name in PROJECTIONS
    ]
    return matrices, load_file(root / "granite-signals.safetensors")


def record_granite_layer(root):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = locate("ibm-granite/granite-3.1-1b-a400m-instruct")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    signals = {}

    def record(module, inputs, output):
        output = output[0] if isinstance(output, tuple) else output
        signals.update(x=inputs[0][0].clone(), y=output[0].clone())

    model.model.layers[LAYER].block_sparse_moe.register_forward_hook(record)
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))

    stored, name = load_file(folder / "model.safetensors"), f"model.layers.{LAYER}.block_sparse_moe"
    stacks = (
        *stored[f"{name}.input_linear.weight"].chunk(2, 1),
        stored[f"{name}.output_linear.weight"],
    )
    for form, convert in ("fp8", to_fp8), ("nvfp4", lambda w: to_nvfp4(w, float(w.abs().max()))):
        tensors = {}
        for projection, stack in zip(PROJECTIONS, stacks, strict=True):
            experts = [convert(weight) for weight in stack]
            for field in FIELDS:
                if getattr(experts[0], field) is not None:
                    tensors[f"{projection}.{field}"] = torch.cat(
                        [getattr(e, field) for e in experts]
                    )
        save_file(tensors, root / f"granite-{form}.safetensors")
    signals["router"] = stored[f"{name}.router.layer.weight"]
    save_file(signals, root / "granite-signals.safetensors")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(parents=True, exist_ok=True)
    smollm_nvfp4(root)
    record_granite_layer(root)
