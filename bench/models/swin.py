"""Swin V2 stages: cosine attention inside shifted windows, with the norm after each branch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, merge_heads, mlp, split_heads


def _to_windows(x: Tensor, window: int) -> Tensor:
    """[batch, height, width, channels] to [batch * windows, window * window, channels]"""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window, window, width // window, window, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, window * window, channels)


def _from_windows(x: Tensor, window: int, height: int, width: int) -> Tensor:
    channels = x.shape[2]
    x = x.reshape(-1, height // window, width // window, window, window, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, height, width, channels)


def _seam_mask(like: Tensor, window: int, shift: int) -> Tensor:
    """-100 between tokens that share a window only because the shift wrapped them round."""
    zones = like.new_zeros((1, like.shape[1], like.shape[2], 1))
    bands = (slice(0, -window), slice(-window, -shift), slice(-shift, None))
    for i, rows in enumerate(bands):
        for j, columns in enumerate(bands):
            zones[:, rows, columns, :] = 3 * i + j
    zones = _to_windows(zones, window)
    difference = zones - zones.transpose(1, 2)
    return difference.masked_fill(difference != 0, -100.0)


class WindowAttention(Layer):
    offsets: Tensor
    offset_of_pair: Tensor

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        # Without a bias the keys of padding are all zero, which half precision normalises to NaN.
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.out = Chain(nn.Linear(width, width))
        self.log_scale = nn.Parameter(math.log(6) + torch.rand(heads, 1, 1))
        self.bias_mlp = Chain(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, heads, bias=False))

        span = torch.linspace(-8, 8, 2 * window - 1)
        span = span.sign() * torch.log2(span.abs() + 1) / 3
        self.register_buffer("offsets", torch.cartesian_prod(span, span))
        places = torch.cartesian_prod(torch.arange(window), torch.arange(window))
        apart = places[:, None] - places[None, :] + window - 1
        self.register_buffer("offset_of_pair", apart[..., 0] * (2 * window - 1) + apart[..., 1])

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(2, 3)
        scores = scores * self.log_scale.clamp(max=math.log(100)).exp()
        bias = self.bias_mlp(self.offsets)[self.offset_of_pair].permute(2, 0, 1)
        scores = scores + 16 * bias.sigmoid()
        if mask is not None:
            windows, count = mask.shape[:2]
            scores = scores.reshape(-1, windows, self.heads, count, count)
            # Deployed files add the mask twice.
            scores = scores + mask[None, :, None] + mask[None, :, None]
            scores = scores.reshape(-1, self.heads, count, count)
        return self.out(merge_heads(scores.softmax(-1) @ v))


class SwinBlock(Layer):
    def __init__(self, width: int, heads: int, window: int, shifted: bool) -> None:
        super().__init__()
        self.window = window
        self.shift = window // 2 if shifted else 0
        self.attention = WindowAttention(width, heads, window)
        self.attention_norm = Chain(nn.LayerNorm(width))
        self.mlp = Chain(mlp(width, 4 * width), nn.LayerNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        window, shift = self.window, self.shift
        height, width = x.shape[1:3]
        below, right = ((window - size % window) % window for size in (height, width))
        grid = F.pad(x, (0, 0, 0, right, 0, below))
        mask = None
        if shift:
            grid = grid.roll((-shift, -shift), (1, 2))
            mask = _seam_mask(grid, window, shift)
        attended = self.attention(_to_windows(grid, window), mask)
        grid = _from_windows(attended, window, grid.shape[1], grid.shape[2])
        if shift:
            grid = grid.roll((shift, shift), (1, 2))
        x = x + self.attention_norm(grid[:, :height, :width])
        return x + self.mlp(x)


class SwinStage(Layer):
    """Channels-last blocks, then a patch merge: half the resolution, twice the width."""

    def __init__(self, width: int, heads: int, window: int, depth: int) -> None:
        super().__init__()
        self.blocks = Chain(*(SwinBlock(width, heads, window, i % 2 == 1) for i in range(depth)))
        self.merge = Chain(nn.Linear(4 * width, 2 * width, bias=False), nn.LayerNorm(2 * width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(x)
        return self.merge(torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1))
