import json

import pytest
import torch

from tests.checkpoint.folders import FAMILIES, read_config, read_tensors, rewrite
from tests.models.scoring import assert_close, load, logprobs, reference_logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_and_logprobs_are_transformers(tiny_model, family):
    folder = tiny_model(family)
    for case in json.loads((folder / "expected.json").read_text())["cases"]:
        output = case["output_ids"]
        best = logprobs(folder, case["prompt_ids"] + output[:-1])[-len(output) :].max(-1)
        assert best.indices.tolist() == output
        assert_close(best.values, torch.tensor(case["logprobs"]))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_logprob_is_within_a_thousandth_of_transformers(tiny_model, family):
    assert_close(logprobs(tiny_model(family)), reference_logprobs(tiny_model(family)))


def test_routing_weights_need_not_sum_to_one(tiny_model, tmp_path):
    folder = rewrite(tiny_model("qwen3_moe"), tmp_path / "m", norm_topk_prob=False)
    assert_close(logprobs(folder), reference_logprobs(folder))


@pytest.mark.parametrize("config", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
def test_qwen3_layers_without_experts_have_a_dense_mlp(tiny_model, tmp_path, config):
    mlp = "model.layers.0.mlp."
    tensors = {n: t for n, t in read_tensors(tiny_model("qwen3_moe")).items() if mlp not in n}
    tensors |= {n: t for n, t in read_tensors(tiny_model("llama")).items() if mlp in n}
    folder = rewrite(tiny_model("qwen3_moe"), tmp_path / "m", tensors, **config)
    assert_close(logprobs(folder), reference_logprobs(folder))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_wider_weights_are_not_rounded_to_bf16(tiny_model, tmp_path, dtype):
    source = tiny_model("granitemoe")
    tensors = {n: (t.float() * 1.003).to(dtype) for n, t in read_tensors(source).items()}
    folder = rewrite(source, tmp_path / "m", tensors)
    assert_close(logprobs(folder), reference_logprobs(folder))


def test_a_stored_head_wins_over_a_tie_in_the_config(tiny_model, tmp_path):
    folder = rewrite(tiny_model("llama"), tmp_path / "m", tie_word_embeddings=True)
    assert_close(logprobs(folder), reference_logprobs(folder))


def test_stacked_experts_give_the_bits_of_single_ones(tiny_model, tmp_path):
    from tests.make_tiny import stack_experts

    source = tiny_model("qwen3_moe")
    folder = rewrite(source, tmp_path / "m", stack_experts(read_tensors(source)))
    assert torch.equal(logprobs(folder), logprobs(source))


def test_weight_bytes_are_about_those_on_disk(tiny_model):
    folder = tiny_model("qwen3_moe")
    stored = sum(tensor.nbytes for tensor in read_tensors(folder).values())
    assert stored <= load(folder).weight_bytes <= 1.02 * stored


def test_real_smollm_is_within_a_thousandth_of_transformers(smollm):
    from tokenizers import Tokenizer

    text = "The tide came in slowly, and by noon the boats were afloat again."
    prompt = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids
    assert read_config(smollm)["tie_word_embeddings"]
    assert_close(logprobs(smollm, prompt), reference_logprobs(smollm, prompt))
