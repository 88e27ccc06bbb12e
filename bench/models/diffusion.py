"""One denoising step of a U-Net of Stable Diffusion 1.5's sizes, and of a diffusion transformer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, conv, merge_heads, split_heads
from bench.workload import Input, Shape, Workload, picture


class Config(NamedTuple):
    widths: tuple[int, ...]
    """Of each level. All but the last have transformers."""
    blocks: int
    """At each level on the way down. The way up has one more."""
    heads: int
    groups: int
    prompt: int
    """The width of the prompt's tokens."""

    @property
    def time(self) -> int:
        return 4 * self.widths[0]


_FULL = Config((320, 640, 1280, 1280), blocks=2, heads=8, groups=32, prompt=768)
_SMALL = Config((16, 32), blocks=1, heads=2, groups=4, prompt=24)


class Attention(Layer):
    def __init__(self, width: int, source: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.key, self.value = (nn.Linear(source, width, bias=False) for _ in range(2))
        self.out = Chain(nn.Linear(width, width))

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        projected = self.query(x), self.key(source), self.value(source)
        q, k, v = (split_heads(each, self.heads) for each in projected)
        return self.out(merge_heads(F.scaled_dot_product_attention(q, k, v)))


class PixelTransformer(Layer):
    """The pixels attend to each other, then to the prompt, then pass through a gated MLP."""

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.enter = Chain(nn.GroupNorm(config.groups, width, 1e-6), conv(width, width, 1))
        self.own_norm, self.prompt_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.own = Attention(width, width, config.heads)
        self.prompt = Attention(width, config.prompt, config.heads)
        self.widen = Chain(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow = nn.Linear(4 * width, width)
        self.leave = Chain(conv(width, width, 1))

    def forward(self, image: Tensor, prompt: Tensor) -> Tensor:
        grid = self.enter(image).permute(0, 2, 3, 1)
        x = grid.flatten(1, 2)
        normed = self.own_norm(x)
        x = x + self.own(normed, normed)
        x = x + self.prompt(self.prompt_norm(x), prompt)
        hidden, gate = self.widen(x).chunk(2, -1)
        x = x + self.narrow(hidden * F.gelu(gate))
        return image + self.leave(x.reshape(grid.shape).permute(0, 3, 1, 2))


def _norm_conv(inputs: int, outputs: int, groups: int) -> Chain:
    return Chain(nn.GroupNorm(groups, inputs), nn.SiLU(), conv(inputs, outputs, 3))


class Block(Layer):
    """Two residual convolutions with the time added between them, and perhaps a transformer."""

    def __init__(self, inputs: int, outputs: int, config: Config, attends: bool) -> None:
        super().__init__()
        self.first = _norm_conv(inputs, outputs, config.groups)
        self.time = Chain(nn.SiLU(), nn.Linear(config.time, outputs))
        self.second = _norm_conv(outputs, outputs, config.groups)
        self.shortcut = Chain() if inputs == outputs else Chain(conv(inputs, outputs, 1))
        self.transformer = PixelTransformer(outputs, config) if attends else None

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        return x if self.transformer is None else self.transformer(x, prompt)


class UNet(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, last = config.widths[0], len(config.widths) - 1
        self.frequencies = width // 2
        self.time = Chain(
            nn.Linear(width, config.time), nn.SiLU(), nn.Linear(config.time, config.time)
        )
        self.down, self.up = nn.ModuleList([conv(4, width, 3)]), nn.ModuleList()
        skips = [width]
        for level, outputs in enumerate(config.widths):
            for _ in range(config.blocks):
                self.down.append(Block(width, outputs, config, attends=level < last))
                width = outputs
                skips.append(width)
            if level < last:
                self.down.append(conv(width, width, 3, 2))
                skips.append(width)
        self.middle = nn.ModuleList(Block(width, width, config, first) for first in (True, False))
        for level, outputs in reversed(list(enumerate(config.widths))):
            for _ in range(config.blocks + 1):
                self.up.append(Block(width + skips.pop(), outputs, config, attends=level < last))
                width = outputs
            if level > 0:
                self.up.append(Chain(nn.Upsample(scale_factor=2), conv(width, width, 3)))
        self.end = _norm_conv(width, 4, config.groups)

    def forward(self, x: Tensor, step: Tensor, prompt: Tensor) -> Tensor:
        exponents = torch.arange(self.frequencies, device=x.device) / self.frequencies
        angles = step[:, None] * (-math.log(1e4) * exponents).exp()
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        skips = []
        for layer in self.down:
            x = layer(x, time, prompt) if isinstance(layer, Block) else layer(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, time, prompt)
        for layer in self.up:
            joins = isinstance(layer, Block)
            x = layer(torch.cat([x, skips.pop()], 1), time, prompt) if joins else layer(x)
        return self.end(x)


def _halfway(shape: Shape, _: torch.Generator) -> Tensor:
    return torch.full(shape, 500.0)


def unet_workload(small: bool) -> Workload:
    config, side, words = (_SMALL, 8, 7) if small else (_FULL, 64, 77)
    return Workload(
        lambda: UNet(config),
        inputs=(
            Input("latents", (2, 4, side, side), picture),
            Input("step", (2,), _halfway, needs_float32=True),
            Input("prompt", (2, words, config.prompt)),
        ),
        outputs=("noise",),
        gains={"*.second.2.weight": 0.5, "*.leave.0.weight": 0.25, "*.shortcut.0.weight": 0.6},
        slow_to_trace=True,
    )


class ModulatedLayer(Layer):
    """A transformer layer whose norms and residual gates are computed from a condition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.controls = Chain(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm = Chain(nn.LayerNorm(width, elementwise_affine=False))
        self.project = Chain(nn.Linear(width, 3 * width))
        self.out = Chain(nn.Linear(width, width))
        self.mlp = Chain(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        controls = self.controls(condition).unsqueeze(1).chunk(6, 2)
        for branch, (shift, scale, gate) in (self._attend, controls[:3]), (self.mlp, controls[3:]):
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return x

    def _attend(self, x: Tensor) -> Tensor:
        packed = self.project(x).reshape(x.shape[0], x.shape[1], 3, self.heads, -1)
        q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
        return self.out(merge_heads(F.scaled_dot_product_attention(q, k, v)))


class DiffusionTransformer(Layer):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(ModulatedLayer(width, heads) for _ in range(depth))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, condition)
        return x


def transformer_workload(small: bool) -> Workload:
    width, heads, depth, length = (32, 2, 2, 24) if small else (1536, 12, 8, 4096)
    return Workload(
        lambda: DiffusionTransformer(width, heads, depth),
        (Input("patches", (2, length, width)), Input("condition", (2, width))),
        ("denoised",),
        gains={"*.controls.1.weight": 0.6},
        slow_to_trace=True,
    )
