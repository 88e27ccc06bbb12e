"""The flow estimator of a text-to-speech model: causal convolutions and transformer blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, SelfAttention, mlp
from bench.workload import Input, Range, Shape, Workload, padding_mask


def _causal_conv(inputs: int, outputs: int) -> Chain:
    return Chain(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(inputs, outputs, 3))


class ConvUnit(Layer):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _causal_conv(inputs, outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return F.mish(self.norm(self.conv(x * mask).transpose(1, 2)).transpose(1, 2)) * mask


class TransformerBlock(Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, heads, 2 * width // heads, bias=False)
        self.mlp = Chain(nn.LayerNorm(width), mlp(width, 4 * width))

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), bias)
        return x + self.mlp(x)


class Stage(Layer):
    """A residual block that takes in the time, then transformer blocks."""

    def __init__(self, inputs: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.heads = heads
        self.first = ConvUnit(inputs, width)
        self.time = Chain(nn.Mish(), nn.Linear(4 * width, width))
        self.second = ConvUnit(width, width)
        self.shortcut = Chain(nn.Conv1d(inputs, width, 1))
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(depth))

    def forward(self, x: Tensor, mask: Tensor, time: Tensor) -> Tensor:
        hidden = self.first(x, mask) + self.time(time)[:, :, None]
        x = (self.second(hidden, mask) + self.shortcut(x * mask)).transpose(1, 2)
        batch, length = x.shape[:2]
        # Deployed files spell the key mask out for every query and head, as this does.
        visible = mask.bool().repeat(1, length, 1)
        bias = (1 - visible.to(x.dtype)) * -1e10
        bias = bias[:, None]
        # PyTorch is spared the copy for each head, which slows its attention.
        if torch.onnx.is_in_onnx_export():
            bias = bias.repeat(1, self.heads, 1, 1).reshape(batch, self.heads, -1, length)
        for block in self.blocks:
            x = block(x, bias)
        return x.transpose(1, 2)


class Estimator(Layer):
    def __init__(self, mels: int, width: int, heads: int, middle: int, depth: int) -> None:
        super().__init__()
        self.frequencies = 2 * mels
        self.time = Chain(
            nn.Linear(4 * mels, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width)
        )
        self.down = Stage(4 * mels, width, heads, depth)
        self.down_conv = _causal_conv(width, width)
        self.middle = nn.ModuleList(Stage(width, width, heads, depth) for _ in range(middle))
        self.up = Stage(2 * width, width, heads, depth)
        self.up_conv = _causal_conv(width, width)
        self.last = ConvUnit(width, width)
        self.project = Chain(nn.Conv1d(width, mels, 1))

    def forward(
        self, x: Tensor, mask: Tensor, mu: Tensor, t: Tensor, speakers: Tensor, cond: Tensor
    ) -> Tensor:
        steps = torch.arange(self.frequencies, device=t.device).float()
        angles = 1000 * t[:, None] * torch.exp(steps * -math.log(10000) / (self.frequencies - 1))
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype))

        x = torch.cat([x, mu, speakers[:, :, None].expand(-1, -1, x.shape[2]), cond], 1)
        skip = self.down(x, mask, time)
        x = self.down_conv(skip * mask)
        for stage in self.middle:
            x = stage(x, mask, time)
        x = self.up(torch.cat([x, skip], 1), mask, time)
        x = self.last(self.up_conv(x * mask), mask)
        return self.project(x * mask) * mask


def _flow_times(shape: Shape, generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator)


def workload(small: bool) -> Workload:
    mels = 10 if small else 80
    frames = (2, mels, "length")
    return Workload(
        lambda: Estimator(mels, 32, 4, 1, 1) if small else Estimator(mels, 256, 8, 12, 4),
        inputs=(
            Input("x", frames),
            Input("mask", (2, 1, "length"), padding_mask(torch.float32)),
            Input("mu", frames),
            Input("t", (2,), _flow_times, needs_float32=True),
            Input("spks", (2, mels)),
            Input("cond", frames),
        ),
        outputs=("estimator_out",),
        ranges={"length": Range(4, 25, 150) if small else Range(4, 193, 6800)},
        opset=18,
        gains={
            "*.shortcut.0.weight": 0.65,
            "*.second.norm.weight": 0.5,
            "*.out.weight": 0.25,
            "*.mlp.1.2.weight": 0.25,
        },
    )
