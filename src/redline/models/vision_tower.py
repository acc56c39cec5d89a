"""The vision tower, in torch's own operations: from an image's pixels to its tokens' embeddings."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from redline.spec.layers.weights import TensorSpec
from redline.spec.vision import PATCH_TILE, VisionSpec

_EPS = 1e-6
# Neither stores the scores, and neither compiles anything for a new size, as cuDNN's would.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class VisionTower:
    """Encodes one image at a time, so an image's bits depend on nothing but its pixels.

    It works in bf16 on a GPU and in fp32 on a CPU, and never waits for the device. Patches are in
    the order of their tokens, with those of one token together.
    """

    def __init__(
        self,
        spec: VisionSpec,
        read: Callable[[TensorSpec], Tensor],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.spec, self._device = spec, device
        self._dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        self._weights = {
            each.name.removeprefix(spec.prefix): read(each).to(self._dtype)
            for each in spec.tensors()
        }
        self.nbytes = sum(tensor.nbytes for tensor in self._weights.values())
        # By channel, what each of a byte's values becomes. The roundings are the processor's.
        levels = (np.arange(256) * (1 / 255)).astype(np.float32)
        mean, std = (np.array(each, np.float32)[:, None] for each in (spec.mean, spec.std))
        self._levels = torch.from_numpy((levels - mean) / std).to(device, self._dtype)
        self._channels = torch.arange(3, dtype=torch.int32, device=device).view(3, 1, 1)
        pairs = spec.width // spec.heads // 4  # for each of the two axes
        exponents = torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / (2 * pairs)
        self._frequencies = (1.0 / spec.theta**exponents).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 [height, width, 3] to [tokens, the language model's width]."""
        spec = self.spec
        grid = len(pixels) // spec.patch, pixels.shape[1] // spec.patch
        patches = self.patches(pixels)
        places = self._places(*grid)
        x = torch.empty(len(patches), spec.width, dtype=self._dtype, device=self._device)
        for tile in self._tiles(x):
            x[tile] = self._linear("patch_embed.proj", self.pixel_values(patches[tile]))
            x[tile] += self._position_embeddings(places[tile], grid)
        angles = (places[:, :, None] * self._frequencies).flatten(1)[:, None, None]
        cos, sin = angles.cos(), angles.sin()
        qkv = x.new_empty(len(x), 3, spec.heads, spec.width // spec.heads)
        for number in range(spec.depth):
            self._block(f"blocks.{number}", x, qkv, cos, sin)
        del qkv
        return torch.cat([self._merge(x[tile]) for tile in self._tiles(x)])

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 [patches, 3, patch, patch]."""
        patch, merge = self.spec.patch, self.spec.merge
        cut = pixels.view(len(pixels) // (merge * patch), merge, patch, -1, merge, patch, 3)
        return cut.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch, patch)

    def pixel_values(self, patches: Tensor) -> Tensor:
        """[patches, 3 * frames * patch * patch]: what transformers' processor gives."""
        indices = patches.int() + 256 * self._channels
        values = self._levels.view(-1).index_select(0, indices.view(-1)).view(indices.shape)
        return values[:, :, None].expand(-1, -1, self.spec.frames, -1, -1).flatten(1)

    def _places(self, rows: int, columns: int) -> Tensor:
        """fp32 [patches, 2]: the row and the column of each."""
        merge = self.spec.merge
        axes = (torch.arange(n, dtype=torch.float32, device=self._device) for n in (rows, columns))
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return grid.view(rows // merge, merge, -1, merge, 2).transpose(1, 2).reshape(-1, 2)

    def _position_embeddings(self, places: Tensor, grid: tuple[int, int]) -> Tensor:
        """Interpolates the learned square bilinearly, with its corners on those of the image."""
        side, table = self.spec.table_side, self._weights["pos_embed.weight"]
        taps = []
        for axis, length in enumerate(grid):
            exact = places[:, axis] * (side - 1) / max(length - 1, 1)
            low, share = exact.long(), exact.frac()[:, None]
            taps.append([(low, 1 - share), ((low + 1).clamp(max=side - 1), share)])
        total = torch.zeros(len(places), table.shape[1], device=self._device)
        for row, row_share in taps[0]:
            for column, column_share in taps[1]:
                total.addcmul_(table[row * side + column], row_share * column_share)
        return total.to(self._dtype)

    def _block(self, name: str, x: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Adds attention and the MLP to `x` in place. `qkv` is scratch memory."""
        for tile in self._tiles(x):
            normed = self._norm(f"{name}.norm1", x[tile])
            weight, bias = self._pair(f"{name}.attn.qkv")
            torch.addmm(bias, normed, weight.T, out=qkv[tile].flatten(1))
            first, second = qkv[tile, :2].chunk(2, -1)
            # The products are in fp32, and each result is rounded once, as it is stored.
            crossed = second * sin[tile], first * sin[tile]
            torch.addcmul(crossed[0].neg_(), first, cos[tile], out=first)
            torch.addcmul(crossed[1], second, cos[tile], out=second)
        with sdpa_kernel(_ATTENTION):
            mixed = functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])
        for tile in self._tiles(x):
            own = x[tile]
            own += self._linear(f"{name}.attn.proj", mixed[0, :, tile].transpose(0, 1).flatten(1))
            wide = self._linear(f"{name}.mlp.linear_fc1", self._norm(f"{name}.norm2", own))
            own += self._linear(f"{name}.mlp.linear_fc2", functional.gelu(wide, approximate="tanh"))

    def _merge(self, x: Tensor) -> Tensor:
        joined = self._norm("merger.norm", x).view(-1, self.spec.width * self.spec.merge**2)
        wide = functional.gelu(self._linear("merger.linear_fc1", joined))
        return self._linear("merger.linear_fc2", wide)

    def _tiles(self, x: Tensor) -> Iterator[slice]:
        """Each holds whole tokens."""
        each = self.spec.merge**2
        size = max(PATCH_TILE // each, 1) * each
        return (slice(first, first + size) for first in range(0, len(x), size))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._pair(name)
        return functional.linear(x, weight.flatten(1), bias)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *self._pair(name), _EPS)

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
