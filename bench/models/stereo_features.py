"""Stereo matching, first stage: an EdgeNeXt backbone and a feature pyramid over both views."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import (
    Chain,
    ConvNeXtBlock,
    Layer,
    PixelNorm,
    basic_block,
    conv,
    conv_norm,
    layer_scale,
    mlp,
)
from bench.workload import Input, Workload, pixels

FEATURE_NAMES = (
    "features_left_04",
    "features_left_08",
    "features_left_16",
    "features_left_32",
    "features_right_04",
    "stem_2x",
)


class Config(NamedTuple):
    widths: tuple[int, int, int, int]
    depths: tuple[int, int, int, int]
    finest: int
    stem: int
    size: tuple[int, int]

    @property
    def pyramid(self) -> tuple[int, int, int, int]:
        """The channels of the features at 1/4, 1/8, 1/16 and 1/32."""
        return self.finest, 2 * self.widths[1], 2 * self.widths[2], self.widths[3]


FULL = Config((48, 96, 160, 304), depths=(3, 3, 9, 3), finest=224, stem=16, size=(448, 640))
SMALL = Config((8, 16, 24, 40), depths=(1, 2, 1, 2), finest=20, stem=4, size=(64, 96))


class ChannelNorm(Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Chain(nn.LayerNorm(width, 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class FourierPositions(Layer):
    """Adds a learned mix of sines and cosines of the row and the column."""

    _FREQUENCIES = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = Chain(conv(4 * self._FREQUENCIES, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        ones = torch.ones(x.shape[0], 1, *x.shape[2:], device=x.device)
        steps = torch.arange(self._FREQUENCIES, device=x.device).float()[:, None, None]
        frequencies = 2 * math.pi * 10000 ** (-steps / self._FREQUENCIES)
        angles = torch.cat([ones.cumsum(a) / x.shape[a] * frequencies for a in (2, 3)], 1)
        return x + self.project(torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype))


class ChannelAttentionBlock(Layer):
    """A cascade of depthwise convolutions over channel groups, then attention across channels."""

    _HEADS = 8

    def __init__(self, width: int, groups: int, positions: bool) -> None:
        super().__init__()
        self.group = math.ceil(width / groups)
        self.cascade = nn.ModuleList(
            conv(self.group, self.group, 3, groups=self.group) for _ in range(groups - 1)
        )
        self.positions = FourierPositions(width) if positions else Chain()
        self.qkv = Chain(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * width))
        self.temperature = nn.Parameter(1 + 3 * torch.rand(self._HEADS, 1, 1))
        self.out = nn.Linear(width, width)
        self.mlp = Chain(nn.LayerNorm(width, 1e-6), mlp(width, 4 * width))
        self.attention_scale, self.mlp_scale = layer_scale(width), layer_scale(width)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(torch.split(x, self.group, 1))
        for i, depthwise in enumerate(self.cascade):
            parts[i] = depthwise(parts[i] + parts[i - 1] if i else parts[i])
        y = self.positions(torch.cat(parts, 1)).flatten(2).transpose(1, 2)

        batch, count, width = y.shape
        q, k, v = self.qkv(y).reshape(batch, count, 3, self._HEADS, -1).permute(2, 0, 3, 4, 1)
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(2, 3)
        attended = (scores * self.temperature).softmax(-1) @ v
        # Inductor may pad the product's strides, and then cannot take a view of it.
        attended = attended.permute(0, 3, 1, 2).contiguous().reshape(batch, count, width)
        y = y + self.attention_scale * self.out(attended)

        update = self.mlp_scale * self.mlp(y.reshape(batch, *x.shape[2:], width))
        return x + update.permute(0, 3, 1, 2)


def _stage(config: Config, index: int) -> Chain:
    width, depth = config.widths[index], config.depths[index]
    local = depth if index == 0 else depth - 1
    blocks = [ConvNeXtBlock(width, 3 + 2 * index, 4 * width) for _ in range(local)]
    if index == 0:
        return Chain(nn.Conv2d(3, width, 4, 4), ChannelNorm(width), *blocks)
    inputs = config.widths[index - 1]
    attention = ChannelAttentionBlock(width, groups=index + 1, positions=index == 1)
    return Chain(ChannelNorm(inputs), nn.Conv2d(inputs, width, 2, 2), *blocks, attention)


class UpBlock(Layer):
    def __init__(self, inputs: int, skip: int) -> None:
        super().__init__()
        self.enlarge = Chain(
            nn.ConvTranspose2d(inputs, skip, 4, 2, 1, bias=False),
            nn.InstanceNorm2d(skip),
            nn.LeakyReLU(),
        )
        self.refine = basic_block(2 * skip, 2 * skip, norm=nn.InstanceNorm2d)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.refine(torch.cat([self.enlarge(x), skip], 1))


class StereoFeatures(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.normalize = PixelNorm()
        self.stages = nn.ModuleList(_stage(config, i) for i in range(4))
        self.ups = nn.ModuleList(
            UpBlock(config.pyramid[i + 1], config.widths[i]) for i in (2, 1, 0)
        )
        self.widen = conv(2 * config.widths[0], config.finest, 1)
        self.stem = Chain(
            conv_norm(3, config.stem, 3, 2, nn.InstanceNorm2d),
            nn.LeakyReLU(),
            conv_norm(config.stem, config.stem, 3, 1, nn.InstanceNorm2d),
            nn.ReLU(),
        )

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        left = self.normalize(left)
        x = torch.cat([left, self.normalize(right)])
        skips = []
        for stage in self.stages:
            x = stage(x)
            skips.append(x)
        pyramid = [skips.pop()]
        for up in self.ups:
            pyramid.insert(0, up(pyramid[0], skips.pop()))
        pyramid[0] = self.widen(pyramid[0])
        return *(level[:1] for level in pyramid), pyramid[0][1:], self.stem(left)


def workload(small: bool) -> Workload:
    config = SMALL if small else FULL
    return Workload(
        lambda: StereoFeatures(config),
        inputs=tuple(Input(view, (1, 3, *config.size), pixels) for view in ("left", "right")),
        outputs=FEATURE_NAMES,
    )
