"""How one request turns logits into tokens."""

import msgspec

MAX_TOP_LOGPROBS = 64
MAX_PROBES = 64  # token ids whose logprobs are reported at every position
MAX_LOGIT_BIASES = 1024
MAX_STOP_IDS = 256


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """One sequence's sampling parameters. The front end validates them, and the core trusts them.

    Logits are changed in this order: repetition penalty, frequency and presence penalties (all
    three count generated tokens only), bias, the ban on `stop_ids` before `min_new_tokens`, the
    grammar's mask, and temperature. Top-k, top-p and min-p then each judge that same distribution,
    and a token must pass all three. Logprobs are the model's own, from before any of this.
    """

    max_new_tokens: int = 128  # 0 only scores the prompt
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct token ids
    seed: int = 0  # 0 to 2**64 - 1; the front end picks one where the user gave none
    stop_ids: tuple[int, ...] = ()  # distinct; holds the EOS ids too, unless they are ignored
    # In llguidance's format. Past `GrammarMasks`, it only says that every sample needs a mask.
    grammar: str = ""
    # Seeds the hashes of the prompt's pages, so only requests with equal salts share a prefix.
    cache_salt: bytes = b""
    priority: int = 0  # a higher one goes first; it changes when tokens come, and never which

    logprobs: bool = False  # report the logprob of each generated token
    prompt_logprobs_from: int | None = None  # first prompt position to score; at least 1
    top_logprobs: int = 0
    probe_ids: tuple[int, ...] = ()


def mask_words(vocab: int) -> int:
    """A mask is this many int32 words. Bit `t % 32` of word `t // 32` allows token `t`."""
    return -(-vocab // 32)
