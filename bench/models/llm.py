"""A language model with layers of Qwen3-0.6B's sizes: a prompt, or one step over a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, merge_heads, split_heads
from bench.workload import Fill, Input, Shape, Workload


class Config(NamedTuple):
    depth: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int


_FULL = Config(depth=14, width=1024, heads=16, key_heads=8, head_size=128, vocabulary=32000)
_SMALL = Config(depth=2, width=32, heads=4, key_heads=2, head_size=16, vocabulary=100)


def _linear(inputs: int, outputs: int) -> Chain:
    return Chain(nn.Linear(inputs, outputs, bias=False))


class RmsNorm(Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.6 + 0.7 * torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()
        scale = (exact.pow(2).mean(2, keepdim=True) + 1e-6).rsqrt()
        return (exact * scale).to(x.dtype) * self.weight


def _attend(query: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    # The TorchScript exporter cannot spell shared key heads, so files repeat them.
    # PyTorch is timed on the spelling it runs faster.
    if not torch.onnx.is_in_onnx_export():
        return F.scaled_dot_product_attention(
            query, keys, values, is_causal=causal, enable_gqa=True
        )
    sharers = query.shape[1] // keys.shape[1]
    keys, values = (
        each.unsqueeze(2).expand(-1, -1, int(sharers), -1, -1).flatten(1, 2)
        for each in (keys, values)
    )
    return F.scaled_dot_product_attention(query, keys, values, is_causal=causal)


class DecoderLayer(nn.Module):
    """Returns the next activations, and all keys and values so far."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width, size = config.width, config.head_size
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.query = _linear(width, config.heads * size)
        self.key, self.value = (_linear(width, config.key_heads * size) for _ in range(2))
        self.out = _linear(config.heads * size, width)
        self.gate, self.widen = (_linear(width, 3 * width) for _ in range(2))
        self.narrow = _linear(3 * width, width)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, *cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, normed = self.config, self.attention_norm(x)

        def rotate(heads: Tensor) -> Tensor:
            middle = config.head_size // 2
            return heads * cos + torch.cat([-heads[..., middle:], heads[..., :middle]], 3) * sin

        query = rotate(split_heads(self.query(normed), config.heads))
        keys = rotate(split_heads(self.key(normed), config.key_heads))
        values = split_heads(self.value(normed), config.key_heads)
        if cache:
            keys, values = torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2)
        x = x + self.out(merge_heads(_attend(query, keys, values, causal=len(cache) == 0)))
        normed = self.mlp_norm(x)
        return x + self.narrow(F.silu(self.gate(normed)) * self.widen(normed)), keys, values


class LanguageModel(nn.Module):
    """From embedded tokens to the last one's logits, then each layer's keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.depth))
        self.logits = _linear(config.width, config.vocabulary)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        caches: list[Tensor] = []
        for layer in self.layers:
            done = len(caches)
            x, keys, values = layer(x, cos, sin, *past[done : done + 2])
            caches += keys, values
        return self.logits(x[:, -1]), *caches


def _rotary_table(first: int, phase: float) -> Fill:
    """Cosines for the positions from `first` on. A phase of a quarter turn makes them sines."""

    def fill(shape: Shape, _: torch.Generator) -> Tensor:
        count, size = shape
        frequencies = 1e-6 ** (torch.arange(0, size, 2) / size)
        angles = torch.arange(first, first + count)[:, None] * frequencies.repeat(2)
        return (angles - phase).cos()

    return fill


def workload(small: bool, batch: int, length: int, cached: int) -> Workload:
    config = _SMALL if small else _FULL
    if small:
        batch, length, cached = min(batch, 2), min(length, 24), min(cached, 23)
    caches = [f"{kind}{i}" for i in range(config.depth) for kind in ("keys", "values")]
    cache_axes = (batch, config.key_heads, cached, config.head_size)
    return Workload(
        lambda: LanguageModel(config),
        inputs=(
            Input("embeddings", (batch, length, config.width)),
            Input("cos", (length, config.head_size), _rotary_table(cached, 0)),
            Input("sin", (length, config.head_size), _rotary_table(cached, torch.pi / 2)),
            *(Input(f"past_{name}", cache_axes) for name in caches if cached),
        ),
        outputs=("logits", *caches),
        gains={"*.out.0.weight": 0.5, "*.narrow.0.weight": 0.5},
        exported_in_half=True,
        slow_to_trace=True,
    )
