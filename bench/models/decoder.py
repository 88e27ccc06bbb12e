"""A transformer decoder with cross-attention: over a whole sequence, and one cached step."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, merge_heads, split_heads
from bench.workload import Input, Range, Workload, padding_mask, tokens

_FIELDS = 9
"""Each position holds this many tokens, whose embeddings are summed."""


class Config(NamedTuple):
    depth: int
    heads: int
    head_size: int
    hidden: int
    encoder_width: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size


_FULL = Config(depth=12, heads=12, head_size=64, hidden=2048, encoder_width=1472, vocabulary=288)
_SMALL = Config(depth=2, heads=4, head_size=16, hidden=96, encoder_width=40, vocabulary=12)


class RmsNorm(Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.6 + 0.7 * torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        return x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Rotary:
    def __init__(self, positions: Tensor, head_size: int, dtype: torch.dtype) -> None:
        self.half = head_size // 2
        steps = torch.arange(self.half, device=positions.device, dtype=torch.float32)
        angles = positions.float()[:, None] * 10000 ** (-steps / self.half)
        angles = torch.cat([angles, angles], -1)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        turned = torch.cat([-x[..., self.half :], x[..., : self.half]], -1)
        return x * self.cos + turned * self.sin


def _projection(inputs: int, outputs: int) -> Chain:
    return Chain(nn.Linear(inputs, outputs, bias=False))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.scale = config.head_size**-0.5
        self.self_norm, self.cross_norm, self.mlp_norm = (RmsNorm(width) for _ in range(3))
        self.query, self.key, self.value, self.out = (_projection(width, width) for _ in range(4))
        self.cross_query, self.cross_out = (_projection(width, width) for _ in range(2))
        self.cross_key = _projection(config.encoder_width, width)
        self.cross_value = _projection(config.encoder_width, width)
        self.gate, self.up = (_projection(width, config.hidden) for _ in range(2))
        self.down = _projection(config.hidden, width)

    def project(self, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        x = self.self_norm(x)
        q, k, v = (split_heads(f(x), self.heads) for f in (self.query, self.key, self.value))
        return rotary(q), rotary(k), v

    def attend(self, q: Tensor, keys_t: Tensor, values: Tensor, hidden: Tensor | None) -> Tensor:
        scores = q @ keys_t * self.scale
        if hidden is not None:
            scores = scores.masked_fill(hidden, float("-inf"))
        return merge_heads(scores.softmax(-1) @ values)

    def finish(self, x: Tensor, keys_t: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
        """Cross-attention, then the SwiGLU layer."""
        q = split_heads(self.cross_query(self.cross_norm(x)), self.heads)
        x = x + self.cross_out(self.attend(q, keys_t, values, hidden))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class _Decoder(nn.Module):
    offsets: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(_FIELDS * config.vocabulary, config.width)
        self.register_buffer("offsets", torch.arange(_FIELDS) * config.vocabulary)
        self.blocks = [Block(config) for _ in range(config.depth)]
        self.layers = nn.ModuleList(self.blocks)
        self.head = Chain(
            RmsNorm(config.width), _projection(config.width, _FIELDS * config.vocabulary)
        )

    def embed(self, fields: Tensor) -> Tensor:
        return F.embedding(fields + self.offsets, self.embedding.weight).sum(2)


class FullDecoder(_Decoder):
    def forward(self, fields: Tensor, encoder_out: Tensor, encoder_valid: Tensor) -> Tensor:
        x = self.embed(fields)
        positions = torch.arange(x.shape[1], device=x.device)
        rotary = Rotary(positions, self.config.head_size, x.dtype)
        future = positions[None, :] > positions[:, None]
        padding = ~encoder_valid[:, None, None, :]
        for block in self.blocks:
            q, k, v = block.project(x, rotary)
            x = x + block.out(block.attend(q, k.transpose(2, 3), v, future))
            keys = split_heads(block.cross_key(encoder_out), block.heads)
            values = split_heads(block.cross_value(encoder_out), block.heads)
            x = block.finish(x, keys.transpose(2, 3), values, padding)
        return self.head(x)


class DecoderStep(_Decoder):
    """Returns the logits, and the row to append to each of the two caches."""

    def forward(
        self,
        fields: Tensor,
        past_keys: Tensor,
        past_values: Tensor,
        cross_keys_t: Tensor,
        cross_values: Tensor,
        encoder_valid: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = self.embed(fields)
        position = torch.arange(1, device=x.device) + past_keys.shape[0]
        rotary = Rotary(position, self.config.head_size, x.dtype)
        padding = ~encoder_valid[:, None, None, :]
        new_keys, new_values = [], []
        for i, block in enumerate(self.blocks):
            q, k, v = block.project(x, rotary)
            new_keys.append(k.permute(2, 0, 1, 3))
            new_values.append(v.permute(2, 0, 1, 3))
            keys = torch.cat([past_keys[:, :, i].permute(1, 2, 0, 3), k], 2)
            values = torch.cat([past_values[:, :, i].permute(1, 2, 0, 3), v], 2)
            x = x + block.out(block.attend(q, keys.transpose(2, 3), values, None))
            x = block.finish(x, cross_keys_t[i], cross_values[i], padding)
        return self.head(x), torch.stack(new_keys, 2), torch.stack(new_values, 2)


_GAINS = {"embedding.weight": 1 / 3, "*.down.0.weight": 0.6}
_VALID = Input("encoder_valid", ("batch", "encoded"), padding_mask(torch.bool))


def _ranges(small: bool, batch: Range) -> dict[str, Range]:
    return {
        "batch": batch,
        "length": Range(1, 24, 70) if small else Range(1, 512, 1024),
        "encoded": Range(1, 10, 20) if small else Range(1, 128, 256),
    }


def full_workload(small: bool) -> Workload:
    config = _SMALL if small else _FULL
    return Workload(
        lambda: FullDecoder(config),
        inputs=(
            Input("x", ("batch", "length", _FIELDS), tokens(config.vocabulary)),
            Input("encoder_out", ("batch", "encoded", config.encoder_width)),
            _VALID,
        ),
        outputs=("logits",),
        ranges=_ranges(small, batch=Range(1, 2, 2)),
        precision="tf32",
        gains=_GAINS,
    )


def step_workload(small: bool) -> Workload:
    config = _SMALL if small else _FULL
    depth, heads, head_size = config.depth, config.heads, config.head_size
    return Workload(
        lambda: DecoderStep(config),
        inputs=(
            Input("x", ("batch", 1, _FIELDS), tokens(config.vocabulary)),
            Input("a_xks", ("length", "batch", depth, heads, head_size)),
            Input("a_xvs", ("length", "batch", depth, heads, head_size)),
            Input("c_xks", (depth, "batch", heads, head_size, "encoded")),
            Input("c_xvs", (depth, "batch", heads, "encoded", head_size)),
            _VALID,
        ),
        outputs=("logits", "new_xks", "new_xvs"),
        ranges=_ranges(small, batch=Range(2, 2, 2)),
        precision="tf32",
        gains=_GAINS,
    )
