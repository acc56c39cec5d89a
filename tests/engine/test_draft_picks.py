"""An MTP head whose later draft passes attend to what its first pass picked."""

import copy
import json

import pytest
import torch
from torch.func import functional_call

import redline
from redline.models.decoder import Decoder
from tests.checkpoint.folders import read_tensors
from tests.engine.test_exactness import GREEDY, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import gpu  # noqa: F401
from tests.engine.test_hybrid import COMMON
from tests.engine.test_sparse import GLM, GLM_FLASH, OFF

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("full_depth")]
each_family = pytest.mark.parametrize("family", [GLM, GLM_FLASH])
PASSES = 3


def drafting(shared):
    return {
        "speculative_algorithm": "NEXTN",
        "speculative_num_steps": PASSES,
        "json_model_override_args": json.dumps({"index_share_for_mtp_iteration": shared}),
    }


@torch.no_grad()
def reference_passes(family, folder, ids, drafts, shared):
    """The logprobs of each pass that led from `ids` to `drafts`, from transformers' modules."""
    from tests.make_tiny import MTP_PREFIXES, load_reference, stack_experts, under

    model = load_reference(family, folder)
    body = getattr(model.model, "language_model", model.model)
    head = stack_experts(under(MTP_PREFIXES[family], read_tensors(folder)))
    layer, given, results = copy.deepcopy(body.layers[-1]), {}, []
    assert all("_hc." in name for name in layer.load_state_dict(head, strict=False).missing_keys)
    body.layers[-1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
    )

    def norm(name, x):
        return functional_call(body.norm, {"weight": head[f"{name}.weight"].float()}, x)

    def repeat_the_first_picks(module, args, picks):
        first = len(ids) - 2  # GLM-5 fills a short list with later tokens, which it then masks
        picks[:, first + 1 :] = picks[:, first].where(picks[:, first] <= first, picks[0, first, 0])

    if shared:
        layer.self_attn.indexer.register_forward_hook(repeat_the_first_picks)
    hidden, followers = body(torch.tensor([ids[:-1]]), use_cache=False)[0], ids[1:]
    for draft in drafts:
        tokens = torch.tensor([followers])
        body(tokens, use_cache=False)  # only for the mask and the rotations of this length
        x = torch.cat([norm("enorm", body.embed_tokens(tokens)), norm("hnorm", hidden)], -1)
        x = x @ head["eh_proj.weight"].float().T
        x = x + layer.self_attn(**given | {"hidden_states": layer.input_layernorm(x)})[0]
        x = norm("shared_head.norm", x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]
        results.append(model.lm_head(x)[0, 0].log_softmax(0))
        hidden, followers = torch.cat([hidden, x], 1), [*followers, int(draft)]
    return torch.stack(results)


@pytest.fixture
def passes(monkeypatch):
    """The logprobs of each pass's first row."""
    seen, draft = [], Decoder.draft

    def record(self, hidden, batch, caches):
        out = draft(self, hidden, batch, caches)
        seen.append(self.logits(out, batch.count, drafted=True)[0].log_softmax(0).cpu())
        return out

    monkeypatch.setattr(Decoder, "draft", record)
    return seen


def first_passes(engine, passes, length):
    """The tokens that the first step's drafts follow, and its passes."""
    passes.clear()
    prompt, sampling = request(length, 2 * PASSES, GREEDY, length)
    [reply] = generate(engine, [(prompt, sampling)], score_prompts=False)
    return [*prompt, reply["output_token_logprobs"][0][1]], torch.stack(passes[:PASSES])


@each_family
@pytest.mark.parametrize("shared", [False, True])
def test_every_pass_is_the_references(tiny_model, passes, family, shared):
    """One prompt is within the indexer's budget, and the other far beyond it."""
    folder = tiny_model(family)
    with redline.Engine(folder, dtype="float32", **drafting(shared), **OFF, **COMMON) as engine:
        for length in 7, 102:
            ids, ours = first_passes(engine, passes, length)
            right, other = (
                reference_passes(family, folder, ids, ours.argmax(1), each)
                for each in (shared, not shared)
            )
            torch.testing.assert_close(ours, right, atol=1e-3, rtol=0)
            assert (ours - other)[1].abs().max() > 0.05


@each_family
def test_requests_keep_their_own_picks_in_a_crowd(tiny_model, passes, family):
    """Near its end a request has fewer draft slots, and so leaves the later passes."""
    requests = [request(50 + 9 * n, 3 + 2 * n, GREEDY, n) for n in range(4)]
    with redline.Engine(tiny_model(family), **drafting(True), **COMMON) as engine:
        alone = [generate(engine, [each], score_prompts=False)[0] for each in requests]
        known = {each.numpy().tobytes() for each in passes}
    passes.clear()
    with redline.Engine(tiny_model(family), **drafting(True), **COMMON) as engine:
        assert_same_bits(generate(engine, requests, score_prompts=False), alone, ["output"])
    assert len(passes) > 2 * PASSES and {each.numpy().tobytes() for each in passes} <= known


@each_family
def test_the_gpus_later_passes_see_the_first_ones_rows(
    gpu,  # noqa: F811
    tiny_model,
    passes,
    family,
    monkeypatch,
):
    monkeypatch.setattr("redline.spec.shape._round_layer", lambda _: None)  # no FP8 noise
    folder, settings = tiny_model(family), gpu | drafting(True) | {"disable_cuda_graph": True}
    with redline.Engine(folder, **settings) as engine:
        ids, ours = first_passes(engine, passes, 7)
    shared, apart = (
        reference_passes(family, folder, ids, ours.argmax(1), each) for each in (True, False)
    )
    assert (ours - shared)[1].abs().mean() < 0.3 * (ours - apart)[1].abs().mean()
