"""Checkpoints that mix formats by layer, against what ModelOpt decodes and what it exports."""

import copy
import random

import pytest
import torch

from redline.checkpoint.contents import find_tensors
from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.shards import list_tensors
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.kernels.formats import Matrix
from redline.kernels.ops.gemm import reference
from redline.kernels.selftest.inputs import Inputs
from redline.kernels.selftest.results import BF16_ERROR, worst_error
from redline.layers.loader import Loader
from redline.models.load import match_weights
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.layers.weights import QUANTIZED_ROLES, LinearSpec, MatrixSpec, leaves
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import read_tensors, rewrite
from tests.checkpoint.libraries import decode, encode
from tests.kernels.gpu_kernels import EMULATED, REAL, open_kernels
from tests.models.scoring import assert_close
from tests.models.test_sparse import assert_computes, scores
from tests.spec.test_shape import with_draft

ENCODING = {"FP8": "modelopt-fp8", "FP8_PB_WO": "modelopt-fp8-blocks", "NVFP4": "modelopt"}


def as_in_qwen3_6(spec):
    """The recipe of NVIDIA's Qwen3.6 uploads."""
    if spec.modules[0].startswith("mtp."):
        return None
    return {"attention": "FP8", "mlp": "NVFP4", "experts": "NVFP4", "head": "NVFP4"}.get(spec.role)


def at_random(spec):
    """Gate and up get one algorithm, and the joins of an MTP head none."""
    module = spec.modules[0].replace("gate_proj", "up_proj").replace("w1", "w3")
    if spec.role not in (*QUANTIZED_ROLES, "head") or module.endswith(("e_proj", "h_proj")):
        return None
    return random.Random(module).choice([*ENCODING, None])


def write_mixed(source, root, algorithm_of):
    """Returns a checkpoint that declares each module's algorithm, and its decoded twin."""
    from tests.make_tiny import stack_experts

    shape = with_draft(source)
    index = WeightIndex(find_tensors(source, shape))
    weights, layers = StoredWeights(index, torch.device("cpu")), {}
    stored, decoded = read_tensors(source), read_tensors(source)
    for spec in match_weights(shape, index).matrices:
        stored.pop(spec.stack and spec.stack.name, None)
        algorithm = algorithm_of(spec)
        for module, weight in zip(spec.modules, weights.matrix(spec).values, strict=True):
            state = encode(weight, ENCODING[algorithm]) if algorithm else {"weight": weight}
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in state.items()}
            decoded[f"{module}.weight"] = decode(state)
            layers |= {module: {"quant_algo": algorithm}} if algorithm else {}
    if shape.family == "qwen3_5_moe":  # transformers takes its experts stacked
        decoded = stack_experts({n: t for n, t in decoded.items() if not n.startswith("mtp.")})
    declared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return (
        rewrite(source, root / "mixed", stored, quantization_config=declared),
        rewrite(source, root / "decoded", decoded),
    )


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3_5", as_in_qwen3_6),
        ("glm_moe_dsa", at_random),
        pytest.param("qwen3_5_moe", as_in_qwen3_6, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", at_random, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", at_random, marks=pytest.mark.slow),
    ],
)
def test_a_mix_computes_what_modelopt_decodes_and_is_planned_at_its_size(
    tiny_model, tmp_path, family, recipe
):
    folder, decoded = write_mixed(tiny_model(family), tmp_path, recipe)
    assert_computes(folder, decoded)

    shape = with_draft(folder)
    index, dummy = WeightIndex(find_tensors(folder, shape)), DummyWeights(shape, "cpu", seed=0)
    matrices = match_weights(shape, index).matrices
    formats = [index.matrices(spec)[0].format for spec in matrices]
    assert list(map(dummy.format_of, matrices)) == formats and len(set(formats)) == 3
    read = (t for name, t in index.tensors.items() if not name.startswith(shape.unread_prefixes))
    assert declared_weight_bytes(shape) == pytest.approx(sum(t.nbytes for t in read), rel=0.01)


@pytest.mark.slow
def test_two_ranks_compute_a_mix_as_one_does(tiny_model, tmp_path):
    folder, _ = write_mixed(tiny_model("qwen3_5_moe"), tmp_path, as_in_qwen3_6)
    assert_close(scores(folder, tp_size=2), scores(folder))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["FP8_DEFAULT_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_what_modelopt_exports_computes_what_it_decodes(tiny_model, tmp_path, family, preset):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    from tests.make_tiny import auto_class, write_tokenizer

    source, folder = tiny_model(family), tmp_path / "exported"
    model, ids = auto_class(family).from_pretrained(source), torch.arange(64)[None]
    mtq.quantize(model, copy.deepcopy(getattr(mtq, preset)), lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)
    write_tokenizer(folder)
    written = read_tensors(folder)
    decoded = {name: written[name] for name in read_tensors(source)}
    for name in decoded:
        if f"{name}_scale" in written:
            state = {"weight": written[name], "weight_scale": written[f"{name}_scale"]}
            decoded[name] = decode(state)
    assert read_shape(folder).declared_formats == {"fp8", "bf16"}
    assert_computes(folder, rewrite(source, tmp_path / "decoded", decoded))


@pytest.fixture(scope="module", params=[*EMULATED, *REAL])
def gpu(request):
    pytest.importorskip("modelopt")  # a machine that only runs the GPU tests may lack it
    return open_kernels(request.param, request.config)


def test_a_gpu_decodes_a_scale_per_tensor_as_modelopt_does_in_bf16(gpu, tmp_path):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from safetensors.torch import save_file

    codes = torch.arange(256, dtype=torch.uint8)
    values = torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn).view(4, 64)
    x, count = torch.eye(64, device=gpu.device).bfloat16(), Inputs(gpu.device).ints([64])
    for scale in torch.tensor([1.2345e-6, 3.3e-4, 0.0123, 7.7]):
        save_file({"m.weight": values, "m.weight_scale": scale}, tmp_path / "model.safetensors")
        weights = StoredWeights(WeightIndex(list_tensors(tmp_path)), gpu.device)
        packed = gpu.pack([weights.matrix(MatrixSpec(("m",), 4, 64, "mlp"))])
        expected = from_quantized_weight(values, scale, "fp8", torch.bfloat16)
        assert torch.equal(gpu.gemm(x, packed, count, fp32=True).cpu(), expected.float().T)


@pytest.mark.slow
def test_a_gpus_gemms_take_every_matrix_of_a_mix(gpu, tiny_model, tmp_path):
    """The last two layers have each kind of attention. Only the gates are left unquantized."""
    folder, decoded = write_mixed(tiny_model("qwen3_5"), tmp_path, as_in_qwen3_6)
    shape, inputs, expected = read_shape(folder), Inputs(gpu.device), read_tensors(decoded)
    source = StoredWeights(WeightIndex(find_tensors(folder, shape)), gpu.device)
    loader, weights, formats = Loader(source, shape, gpu, 8, lambda _: None), shape.weights(), []
    last = dict(list(weights["layers"].items())[-2:])
    for leaf in filter(lambda x: isinstance(x, LinearSpec), [*leaves(last), weights["head"]]):
        linear, x = loader.load(leaf), inputs.normal(3, leaf.matrices[0].columns)
        parts = [Matrix("fp32", expected[f"{m.modules[0]}.weight"][None]) for m in leaf.matrices]
        wanted = reference.gemm(x.cpu(), parts, gated=leaf.gated)
        actual = linear(x, inputs.ints([3]), fp32=leaf is weights["head"])
        assert worst_error(actual.cpu(), wanted) < BF16_ERROR
        formats += [pack.format for pack in linear.packs]
    assert " ".join(formats) == "fp8 bf16 fp8 nvfp4 nvfp4 fp8 fp8 nvfp4 nvfp4 nvfp4"
