"""DSpark, the drafter of DeepSeek-V4's July release, as plain data."""

import msgspec

from redline.spec.layers.weights import LinearSpec, TensorSpec, Weights, matrix


class DSparkSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A drafter that guesses a block of tokens in one pass, with a layer for each target layer.

    Its input is the last sampled token and then noise tokens. They attend to each other, and to a
    window of rows that come from the target layers' outputs. A bigram head then corrects each
    position's logits for the draft before it.
    """

    block_size: int
    noise_token: int
    target_layers: tuple[int, ...]  # the model's layers whose outputs it reads, in ascending order
    bigram_rank: int

    def bigram_weights(self, name: str, vocab: int) -> Weights:
        """Every rank holds both tables whole, so that a correction needs no exchange."""
        return {
            "table": TensorSpec(f"{name}.markov_w1.weight", (vocab, self.bigram_rank), "embedding"),
            "head": LinearSpec(matrix(f"{name}.markov_w2", vocab, self.bigram_rank, "plain")),
        }

    def gpu_obstacle(self) -> str | None:
        return "DSpark's bigram rank is no multiple of 64" if self.bigram_rank % 64 else None
