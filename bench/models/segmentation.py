"""Segmentation of RGB and infrared images: two residual trunks joined by Swin blocks."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import (
    RESIDUAL_GAINS,
    Chain,
    ChannelGate,
    Layer,
    basic_block,
    bottleneck,
    conv,
    conv_norm,
)
from bench.models.swin import SwinStage
from bench.workload import Input, Range, Workload, picture


class Config(NamedTuple):
    width: int
    """The stems' channels. Every other width is a multiple."""
    trunk_depths: tuple[int, ...]
    swin_depths: tuple[int, int]
    window: int
    size: tuple[int, int]


_FULL = Config(32, trunk_depths=(2, 2, 3, 3, 2), swin_depths=(2, 6), window=8, size=(480, 640))
_SMALL = Config(8, trunk_depths=(1, 1, 1, 1, 1), swin_depths=(2, 1), window=4, size=(96, 160))


def _resize(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def _preactivated(inputs: int, outputs: int, kernel: int, groups: int = 1) -> Chain:
    layer = conv(inputs, outputs, kernel, groups=groups, bias=False)
    return Chain(nn.BatchNorm2d(inputs), nn.ReLU(), layer)


def _blocks(inputs: int, outputs: int, depth: int, stride: int = 1) -> Chain:
    rest = (basic_block(outputs, outputs) for _ in range(depth - 1))
    return Chain(basic_block(inputs, outputs, stride), *rest)


class Trunk(nn.Module):
    """Returns features at every scale from 1 to 1/64."""

    def __init__(self, channels: int, config: Config) -> None:
        super().__init__()
        w, depths = config.width, config.trunk_depths
        group_norm = partial(nn.GroupNorm, w // 4)
        self.levels = nn.ModuleList(
            [
                Chain(conv_norm(channels, w, 3, 1, group_norm), nn.ReLU()),
                Chain(conv_norm(w, w, 3, 2, group_norm), nn.ReLU()),
                Chain(conv_norm(w, w, 3, 2), nn.ReLU(), _blocks(w, w, depths[0])),
                _blocks(w, 2 * w, depths[1], 2),
                _blocks(2 * w, 4 * w, depths[2], 2),
                _blocks(4 * w, 8 * w, depths[3], 2),
                Chain(
                    bottleneck(8 * w, 8 * w, 16 * w, 2),
                    *(bottleneck(16 * w, 8 * w, 16 * w) for _ in range(depths[4] - 1)),
                ),
            ]
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for level in self.levels:
            x = level(x)
            features.append(x)
        return features


class Blend(Layer):
    """Mixes coarse context into a fine map, at each pixel as far as the two agree."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.compress = conv_norm(context, width, 1)
        self.fine_key = conv_norm(width, width // 2, 1)
        self.coarse_key = conv_norm(width, width // 2, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        coarse = self.compress(context)
        agreement = self.fine_key(x) * _resize(self.coarse_key(coarse), x)
        share = agreement.sum(1, keepdim=True).sigmoid()
        return (1 - share) * x + share * _resize(coarse, x)


class SidePaths(Layer):
    """A detail path and an edge path at 1/8. The edges choose between detail and context."""

    def __init__(self, w: int) -> None:
        super().__init__()
        self.detail = nn.ModuleList(_blocks(2 * w, 2 * w, 2) for _ in range(2))
        self.blends = nn.ModuleList(Blend(2 * w, context) for context in (8 * w, 16 * w))
        self.detail_end = bottleneck(2 * w, 2 * w, 4 * w)
        self.edges = nn.ModuleList([basic_block(2 * w, w), bottleneck(w, w, 2 * w)])
        self.edge_context = nn.ModuleList([conv_norm(8 * w, w, 3), conv_norm(16 * w, 2 * w, 3)])
        self.edge_end = Chain(bottleneck(2 * w, 2 * w, 4 * w), conv_norm(4 * w, 4 * w, 1))
        self.from_detail, self.from_context = (conv_norm(4 * w, 4 * w, 1) for _ in range(2))

    def forward(self, x: Tensor, middle: list[Tensor], context: Tensor) -> Tensor:
        detail = edges = x
        for i, coarse in enumerate(middle):
            detail = self.blends[i](self.detail[i](detail), coarse)
            edges = self.edges[i](edges) + _resize(self.edge_context[i](coarse), x)
        detail, context = self.detail_end(detail), _resize(context, x)
        share = self.edge_end(edges).sigmoid()
        return self.from_detail(detail + (1 - share) * context) + self.from_context(
            context + share * detail
        )


class Pyramid(Layer):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        pools = [nn.AvgPool2d(2 * s + 1, s, s) for s in (2, 4, 8)] + [nn.AdaptiveAvgPool2d(1)]
        self.unpooled = _preactivated(inputs, inner, 1)
        self.pooled = nn.ModuleList(Chain(pool, _preactivated(inputs, inner, 1)) for pool in pools)
        self.mix = _preactivated(4 * inner, 4 * inner, 3, groups=4)
        self.compress = _preactivated(5 * inner, outputs, 1)
        self.skip = _preactivated(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        base = self.unpooled(x)
        scales = torch.cat([_resize(branch(x), x) + base for branch in self.pooled], 1)
        return self.compress(torch.cat([base, self.mix(scales)], 1)) + self.skip(x)


class Segmenter(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        w = config.width
        self.rgb, self.infrared = Trunk(3, config), Trunk(1, config)
        self.fine_gate = Chain(ChannelGate(4 * w), conv_norm(4 * w, 2 * w, 1), nn.ReLU())
        self.embed = conv(2 * w, 6 * w, 1)
        self.swin = Chain(
            nn.LayerNorm(6 * w),
            SwinStage(6 * w, 6, config.window, config.swin_depths[0]),
            SwinStage(12 * w, 12, config.window, config.swin_depths[1]),
        )
        self.unembed = Chain(
            conv_norm(24 * w, 8 * w, 1), nn.ReLU(), conv_norm(8 * w, 16 * w, 3, 2), nn.ReLU()
        )
        self.coarse_gate = Chain(ChannelGate(48 * w), conv_norm(48 * w, 16 * w, 1))
        self.pyramid = Pyramid(16 * w, 3 * w, 4 * w)
        self.sides = SidePaths(w)
        group_norm = partial(nn.GroupNorm, w // 2)
        self.skips = nn.ModuleList(
            Chain(conv_norm(inputs, 4 * w, 1, 1, group_norm), nn.ReLU())
            for inputs in (4 * w, 2 * w, 2 * w, 2 * w)
        )
        self.head = Chain(_preactivated(4 * w, 4 * w, 3), _preactivated(4 * w, 3, 1))

    def forward(self, image: Tensor) -> Tensor:
        pairs = zip(self.rgb(image[:, :3]), self.infrared(image[:, 3:]), strict=True)
        levels = [torch.cat(pair, 1) for pair in pairs]
        fine = self.fine_gate(levels[3])
        attended = self.swin(self.embed(fine).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        coarse = self.coarse_gate(torch.cat([levels[6], self.unembed(attended)], 1))
        x = self.sides(fine, levels[4:6], self.pyramid(coarse))
        for skip, level in zip(self.skips, reversed(levels[:4]), strict=True):
            x = _resize(x, level) + skip(level)
        return self.head(x)


def workload(small: bool) -> Workload:
    config = _SMALL if small else _FULL
    return Workload(
        lambda: Segmenter(config),
        inputs=(Input("input", ("batch", 4, *config.size), picture),),
        outputs=("output",),
        ranges={"batch": Range(1, 2, 3) if small else Range(1, 5, 10)},
        opset=14,
        gains={
            **RESIDUAL_GAINS,
            "*_key.1.weight": 0.3,
            "*.bias_mlp.2.weight": 0.5,
            "*.attention_norm.0.weight": 0.4,
            "swin.*.mlp.1.weight": 0.4,
            "*.from_*.1.weight": 0.3,
        },
    )
