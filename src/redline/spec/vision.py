"""A vision tower (the ViT of Qwen3.5 and its successors), and how images are scaled for it."""

import math
from collections.abc import Iterator

import msgspec

from redline.spec.layers.weights import TensorSpec

MAX_IMAGES = 256  # in one prompt, unless the settings say otherwise
MAX_PIXELS = 2**26  # of an image before it is scaled, and so also after
MAX_ASPECT = 200  # the ratio of its sides; the image processor refuses a larger one
# The tower works on this many patches at a time, except in attention. That bounds its memory.
PATCH_TILE = 8192
# The encoder cache keeps the tower's outputs in blocks of so many tokens. It has `TAIL_BLOCKS` for
# the ends of images, which a conversation's next turn may need; see `scheduler/encoder_cache.py`.
BLOCK_TOKENS, TAIL_BLOCKS = 64, 256


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The tower reads squares of `patch` pixels, and joins `merge` x `merge` of them to a token."""

    prefix: str  # of its tensors' names
    depth: int
    width: int
    mlp_width: int
    heads: int
    out_width: int
    patch: int
    merge: int
    frames: int  # a patch spans this many frames of a video, so an image is repeated
    table_side: int  # the learned position embeddings are a square of this side
    theta: float  # of the tower's own rope

    # These describe the language model's side.
    axis_pairs: tuple[int, int]  # see `ImageTables`
    token: int  # stands in the prompt for each of an image's tokens
    start_token: int
    end_token: int

    # These come from the image processor's config, and from the settings.
    min_pixels: int
    max_pixels: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    max_images: int = MAX_IMAGES

    @property
    def token_side(self) -> int:
        """The side of the square that one token covers, in pixels."""
        return self.patch * self.merge

    def grid_of(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image of this size is scaled to.

        The arithmetic is in the order of Qwen's processor, whose rounding decides close cases.
        """
        side, sides = self.token_side, (height, width)
        rows, columns = (round(each / side) for each in sides)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(math.floor(each / shrink / side), 1) for each in sides)
        elif rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(each * grow / side) for each in sides)
        return rows, columns

    def most_tokens(self, context: int) -> int:
        """The most tokens of one image. Rounding can take a narrow one beyond `max_pixels`."""
        least, most = (pixels / self.token_side**2 for pixels in (self.min_pixels, self.max_pixels))
        grown = least + math.sqrt(least * MAX_ASPECT) + math.sqrt(least / MAX_ASPECT) + 1
        return min(math.ceil(max(most, math.sqrt(most * MAX_ASPECT), grown)), context)

    def body_blocks(self, context: int, chunk_tokens: int) -> int:
        """The encoder cache's blocks besides `TAIL_BLOCKS`: a chunk's images, plus the largest."""
        return -(-(self.most_tokens(context) + chunk_tokens) // BLOCK_TOKENS) + 1

    def tensors(self) -> Iterator[TensorSpec]:
        width, merged = self.width, self.width * self.merge**2
        patch = 3, self.frames, self.patch, self.patch
        yield TensorSpec(f"{self.prefix}pos_embed.weight", (self.table_side**2, width), "offset")
        yield from self._module("patch_embed.proj", width, *patch)
        for block in (f"blocks.{number}" for number in range(self.depth)):
            yield from self._module(f"{block}.norm1", width)
            yield from self._module(f"{block}.attn.qkv", 3 * width, width)
            yield from self._module(f"{block}.attn.proj", width, width)
            yield from self._module(f"{block}.norm2", width)
            yield from self._module(f"{block}.mlp.linear_fc1", self.mlp_width, width)
            yield from self._module(f"{block}.mlp.linear_fc2", width, self.mlp_width)
        yield from self._module("merger.norm", width)
        yield from self._module("merger.linear_fc1", merged, merged)
        yield from self._module("merger.linear_fc2", self.out_width, merged)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors())

    def flops(self, pixels: int) -> int:
        """The FLOPs for an image of this area, in its GEMMs and its attention."""
        patches = pixels // self.patch**2
        return 2 * patches * self.parameters + 4 * patches**2 * self.width * self.depth

    def memory_bytes(self, item_bytes: int, context: int, chunk_tokens: int) -> int:
        """The weights, the encoder cache, and the activations of the largest image."""
        cached = (self.body_blocks(context, chunk_tokens) + TAIL_BLOCKS) * BLOCK_TOKENS
        held = item_bytes * (self.parameters + cached * self.out_width)
        return held + self.activation_bytes(item_bytes, self.most_tokens(context))

    def activation_bytes(self, item_bytes: int, tokens: int) -> int:
        """The most that encoding an image of so many tokens takes, with its pixels."""
        patches = tokens * self.merge**2
        # A patch has its residual, queries, keys, values and their attention's result.
        values = 5 * patches * self.width + tokens * self.out_width
        tile = min(patches, PATCH_TILE) * max(2 * self.mlp_width, 8 * self.width)
        angles = 2 * patches * self.width // self.heads
        return item_bytes * values + 4 * (tile + angles) + 2 * 3 * tokens * self.token_side**2

    def _module(self, name: str, *shape: int) -> Iterator[TensorSpec]:
        """A layer norm, if the weight has one axis, or else a linear layer."""
        name = self.prefix + name
        yield TensorSpec(f"{name}.weight", shape, "projection" if shape[1:] else "norm")
        yield TensorSpec(f"{name}.bias", shape[:1], "bias")
