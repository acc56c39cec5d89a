"""A tiny DeepSeek-V4 with DSpark's drafter, and that drafter built from transformers' V4 layers.

It follows DeepSeek's inference code and SGLang's model, and shares nothing with Redline's.
"""

import torch

from tests.checkpoint.folders import read_config, read_tensors, rewrite

BLOCK, NOISE, TARGETS, RANK = 5, 251, [1, 2, 3], 64


def with_dspark(source, out):
    """A copy of the tiny model in which random DSpark weights replace the MTP head."""
    tensors, generator = read_tensors(source), torch.Generator().manual_seed(0)
    head = {name[6:]: tensors.pop(name) for name in [*tensors] if name.startswith("mtp.0.")}
    vocab, hidden = tensors["embed.weight"].shape

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def shuffled(tensor):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)

    for name, tensor in sorted(head.items()):
        in_layer = name.startswith(("attn", "ffn", "hc_attn", "hc_ffn"))
        stages = range(3) if in_layer else [2] * name.startswith(("norm", "hc_head"))
        tensors |= {f"mtp.{stage}.{name}": shuffled(tensor) for stage in stages}
    own = {
        "0.main_proj": normal(hidden, 3 * hidden) / hidden,
        "0.main_norm": head["hnorm.weight"],
        "2.markov_head.markov_w1": normal(vocab, RANK),
        "2.markov_head.markov_w2": normal(vocab, RANK) / RANK**0.5 * 2,
        "2.confidence_head.proj": normal(1, hidden + RANK),
    }
    tensors |= {f"mtp.{name}.weight": tensor.bfloat16() for name, tensor in own.items()}
    keys = {"block_size": BLOCK, "noise_token_id": NOISE, "markov_rank": RANK}
    keys = {f"dspark_{key}": value for key, value in keys.items()}
    return rewrite(source, out, tensors, dspark_target_layer_ids=TARGETS, **keys)


class Reference:
    def __init__(self, source, folder, scratch):
        from tests.make_tiny import load_reference

        self.model, stored = load_reference("deepseek_v4", source), read_tensors(folder)
        names = "main_proj", "main_norm", "markov_w1", "markov_w2", "confidence_head"
        self.own = {key: stored.pop(n).float() for n in [*stored] for key in names if key in n}
        tensors = {name: stored[name] for name in ("embed.weight", "head.weight")}
        for name in [name for name in stored if name.startswith("mtp.")]:
            rest = name[6:]
            is_end = rest.startswith(("norm", "hc_head"))
            tensors[rest if is_end else name.replace("mtp", "layers")] = stored[name]
        changes = {"num_hidden_layers": 3, "num_hash_layers": 0, "compress_ratios": [0] * 4}
        self.drafter = load_reference("deepseek_v4", rewrite(source, scratch, tensors, **changes))
        self.config = read_config(folder)

    @torch.no_grad()
    def context(self, ids):
        """For each token, the input from which every layer of the drafter makes its row."""
        outputs, layers = [], [self.model.model.layers[number] for number in TARGETS]
        hooks = [x.register_forward_hook(lambda *call: outputs.append(call[2])) for x in layers]
        self.model(torch.tensor([ids]), use_cache=False)
        for hook in hooks:
            hook.remove()
        x = torch.cat([streams.mean(2) for streams in outputs], -1) @ self.own["main_proj"].T
        return torch.rms_norm(x, x.shape[-1:], self.own["main_norm"], self.config["rms_norm_eps"])

    @torch.no_grad()
    def logprobs(self, context, previous):
        """[BLOCK, vocab] after `context`. Each position follows its token in `previous`."""
        length, body = context.shape[1], self.drafter.model
        positions = torch.arange(length + BLOCK)[None]
        unseen = positions < length - self.config["sliding_window"]
        mask = torch.where(unseen, -torch.inf, 0.0).expand(1, 1, length + BLOCK, -1)
        rope = {"main": body.rotary_emb(context, position_ids=positions, layer_type="main")}

        def after_context(attention):
            def attend(x, **_):
                x = torch.cat([context, x], 1)
                return type(attention).forward(attention, x, rope, positions, mask)[0][
                    :, length:
                ], 0

            return attend

        for layer in body.layers:
            layer.self_attn.forward = after_context(layer.self_attn)
        ids = torch.tensor([[previous[0], *[NOISE] * (BLOCK - 1)]])
        logits = self.drafter(ids, use_cache=False).logits[0, : len(previous)]
        return (logits + self.own["markov_w1"][previous] @ self.own["markov_w2"].T).log_softmax(1)
