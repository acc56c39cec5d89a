"""The AWQ and GPTQ layouts against their own libraries.

compressed-tensors reads AWQ. The others are too large to be test dependencies, so their tests run
where `autoawq`, `auto-round` or `gptqmodel` is installed.
"""

import pytest
import torch

from redline.spec.layers.weights import MatrixSpec
from tests.checkpoint.int4_layouts import encode, scheme_of
from tests.checkpoint.test_int4 import stored, weights_of

ROWS, COLUMNS, GROUP = 64, 256, 64
SPEC = MatrixSpec(("a",), ROWS, COLUMNS, "mlp")


def read(folder, state, gptq_v2=False):
    return stored(folder, [state], gptq_v2).matrix(SPEC).dequantize()[0]


def module(layout):
    return encode(weights_of(0, ROWS, COLUMNS), layout, GROUP)[0]


def test_awq_is_read_as_compressed_tensors_converts_it(tmp_path):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    state = module("awq")
    converted = AutoAWQConverter(group_size=GROUP).process({f"a.{n}": t for n, t in state.items()})
    converted = {name.removeprefix("a."): tensor for name, tensor in converted.items()}
    converted["weight_scale"] = converted["weight_scale"].float()
    expected = PackedQuantizationCompressor.decompress(converted, scheme_of(GROUP, False))
    assert torch.equal(read(tmp_path, state), expected["weight"])


@pytest.mark.slow
def test_awq_is_read_as_autoawq_decodes_it(tmp_path):
    library, state = pytest.importorskip("awq.utils.packing_utils"), module("awq")
    tensors = state["qweight"], state["qzeros"], state["scales"].float()
    assert torch.equal(read(tmp_path, state), library.dequantize_gemm(*tensors, 4, GROUP).T)


@pytest.mark.slow
@pytest.mark.parametrize("gptq_v2", [False, True])
def test_gptq_is_read_as_autoround_packs_and_multiplies_it(tmp_path, gptq_v2):
    name = "qlinear_torch" if gptq_v2 else "qlinear_torch_zp"
    library = pytest.importorskip(f"auto_round_extension.torch.{name}")
    linear, generator = torch.nn.Linear(COLUMNS, ROWS, False), torch.Generator().manual_seed(0)
    zeros = torch.randint(16, (ROWS, COLUMNS // GROUP), generator=generator).float()
    layer = library.QuantLinear(4, GROUP, COLUMNS, ROWS, bias=False)
    layer.device = "cpu"  # AutoRound's exporter sets this too
    layer.pack(linear, torch.randn(zeros.shape, generator=generator) / 100, zeros, device="cpu")
    actual = read(tmp_path, layer.state_dict(), gptq_v2)
    assert torch.equal(actual, layer.float()(torch.eye(COLUMNS)).T)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
def test_gptq_is_read_as_gptqmodel_decodes_it(tmp_path, layout):
    """Some zero points are 0, which the first format stores by borrowing from the next."""
    library = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    state, sizes = module(layout), {"in_features": COLUMNS, "out_features": ROWS}
    layer = library.TorchLinear(bits=4, group_size=GROUP, sym=False, desc_act=False, **sizes)
    layer.load_state_dict(state)
    if layout == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    layer.post_init()
    assert (layer.qzeros & 15 == 0).any()
    expected = layer.float().dequantize_weight().T
    assert torch.equal(read(tmp_path, state, layout == "gptq_v2"), expected)
