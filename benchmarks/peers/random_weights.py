"""Fills a peer's model with random weights under which routing depends on the token and is uniform.

The peers' own dummy loaders do not. SGLang's leaves integer weights uninitialized. vLLM's gives
every tensor the same seed and values near 0, so its layers' outputs can outweigh the embeddings.
"""

import torch


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    centred_norms = type(model).__name__.startswith(("Qwen3_5", "Qwen4"))
    for name, parameter in model.named_parameters():
        p = parameter.data
        if p.dtype == torch.uint8:
            p.random_(0, 256)
        elif p.dtype == torch.int32 and name.endswith("_weight"):  # as Humming packs them
            p.view(torch.uint8).random_(0, 256)
        elif p.dtype == torch.float8_e4m3fn and "scale" in name:
            p.view(torch.uint8).random_(0x60, 0x7F)
        elif p.dtype == torch.float8_e4m3fn:
            for part in p.split(16 if p.dim() == 3 else 1 << 20):
                part.copy_(torch.randn(part.shape, device=p.device, dtype=torch.bfloat16).mul_(60))
        elif not p.is_floating_point():
            continue
        elif "scale" in name:
            p.fill_(2e-6 if "scale_2" in name else 2e-5 if "scale_inv" in name else 1.0)
        elif "embed_tokens" in name:
            p.normal_(0, 1)  # these outweigh the layers' outputs, so the token picks the experts
        elif name.endswith("mlp.gate.weight") or "lm_head" in name:
            p.normal_(0, 0.02)
        elif "norm" in name:
            p.fill_(0.0 if centred_norms and "linear_attn" not in name else 1.0)
        else:
            p.normal_(0, 1e-3)
