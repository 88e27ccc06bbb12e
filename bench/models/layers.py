"""Layers that several of the models share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Norm = Callable[[int], nn.Module]


class Layer(nn.Module):
    """A module that returns one tensor."""

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Tensor: ...


class Chain(Layer, nn.Sequential):
    pass


class Skip(Chain):
    """Adds its input to what its layers make of it."""

    def forward(self, x: Tensor) -> Tensor:
        update = x
        for layer in self:
            update = layer(update)
        return x + update


class Residual(Layer):
    """relu(last(body(x)) + shortcut(x))"""

    def __init__(self, body: Chain, last: Chain, shortcut: Chain | None = None) -> None:
        super().__init__()
        self.body = body
        self.last = last
        self.shortcut = shortcut or Chain()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.last(self.body(x)) + self.shortcut(x))


def conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, *, groups: int = 1, bias: bool = True
) -> nn.Conv2d:
    """A convolution whose output is the size of its input, divided by the stride."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias)


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, norm: Norm = nn.BatchNorm2d
) -> Chain:
    return Chain(conv(inputs, outputs, kernel, stride, bias=False), norm(outputs))


def _shortcut(inputs: int, outputs: int, stride: int) -> Chain | None:
    return None if inputs == outputs and stride == 1 else conv_norm(inputs, outputs, 1, stride)


def basic_block(
    inputs: int, outputs: int, stride: int = 1, norm: Norm = nn.BatchNorm2d
) -> Residual:
    body = Chain(conv_norm(inputs, outputs, 3, stride, norm), nn.ReLU())
    return Residual(
        body, conv_norm(outputs, outputs, 3, 1, norm), _shortcut(inputs, outputs, stride)
    )


def bottleneck(
    inputs: int, inner: int, outputs: int, stride: int = 1, first_norm: Norm = nn.BatchNorm2d
) -> Residual:
    body = Chain(
        conv_norm(inputs, inner, 1, norm=first_norm),
        nn.ReLU(),
        conv_norm(inner, inner, 3, stride),
        nn.ReLU(),
    )
    return Residual(body, conv_norm(inner, outputs, 1), _shortcut(inputs, outputs, stride))


RESIDUAL_GAINS = {"*.last.1.weight": 0.25, "*shortcut.0.weight": 0.8}
"""Gains under which a stack of these blocks keeps its activations near unit size."""


def mlp(width: int, hidden: int) -> Chain:
    return Chain(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, width] to [batch, heads, tokens, width / heads]"""
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


class SelfAttention(Layer):
    def __init__(self, width: int, heads: int, head_size: int, bias: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, heads * head_size, bias)
        self.key = nn.Linear(width, heads * head_size, bias)
        self.value = nn.Linear(width, heads * head_size, bias)
        self.out = nn.Linear(heads * head_size, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = (split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        result: Tensor = self.out(merge_heads(F.scaled_dot_product_attention(q, k, v, bias)))
        return result


class ConvNeXtBlock(Layer):
    """A depthwise convolution, then a channels-last MLP whose scaled result is added."""

    def __init__(self, width: int, kernel: int, hidden: int, norm: Norm = nn.LayerNorm) -> None:
        super().__init__()
        self.depthwise = conv(width, width, kernel, groups=width)
        self.mlp = Chain(norm(width), mlp(width, hidden))
        self.scale = layer_scale(width)

    def forward(self, x: Tensor) -> Tensor:
        update = self.scale * self.mlp(self.depthwise(x).permute(0, 2, 3, 1))
        return x + update.permute(0, 3, 1, 2)


def layer_scale(width: int) -> nn.Parameter:
    return nn.Parameter(0.2 + 0.4 * torch.rand(width))


class ChannelGate(Layer):
    """Scales each channel by a function of its global mean and maximum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 16, 2)
        self.mlp = Chain(
            nn.Flatten(), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        logits = self.mlp(F.adaptive_avg_pool2d(x, 1)) + self.mlp(_global_max(x))
        return x * logits.sigmoid()[:, :, None, None]


def _global_max(x: Tensor) -> Tensor:
    # Deployed files hold a full-size MaxPool. PyTorch is timed on the spelling it runs faster.
    if torch.onnx.is_in_onnx_export():
        return F.max_pool2d(x, (int(x.shape[2]), int(x.shape[3])))
    return x.amax((2, 3), keepdim=True)


class PixelNorm(Layer):
    """Brings 0..255 pixels to about zero mean and unit variance."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([123.675, 116.28, 103.53]).reshape(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor([58.395, 57.12, 57.375]).reshape(1, 3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation
