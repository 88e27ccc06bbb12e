"""BERT-base and MiniLM, with a padding mask."""

import torch
from torch import Tensor, nn

from bench.models.layers import Chain, Layer, SelfAttention, mlp
from bench.workload import Input, Range, Workload, padding_mask, tokens

_EPSILON = 1e-12
_POSITIONS = 512


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads, width // heads)
        self.attention_norm = nn.LayerNorm(width, _EPSILON)
        self.mlp = mlp(width, 4 * width)
        self.mlp_norm = Chain(nn.LayerNorm(width, _EPSILON))

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attention(x, bias))
        return self.mlp_norm(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.segments = nn.Embedding(2, width)
        self.positions = nn.Embedding(_POSITIONS, width)
        self.norm = nn.LayerNorm(width, _EPSILON)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(depth))
        self.pooler = Chain(nn.Linear(width, width), nn.Tanh())

    def forward(self, words: Tensor, mask: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(words.shape[1], device=words.device)
        x = self.norm(self.words(words) + self.segments(segments) + self.positions(positions))
        bias = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x, self.pooler(x[:, 0])


def workload(small: bool, width: int = 768, depth: int = 12) -> Workload:
    vocabulary = 100 if small else 30522
    axes = ("batch", "length")
    return Workload(
        lambda: Bert(vocabulary, 64, 4, 2) if small else Bert(vocabulary, width, 12, depth),
        inputs=(
            Input("input_ids", axes, tokens(vocabulary)),
            Input("attention_mask", axes, padding_mask(torch.int64)),
            Input("token_type_ids", axes, tokens(2)),
        ),
        outputs=("last_hidden_state", "pooler_output"),
        ranges={
            "batch": Range(1, 1, 3 if small else 32),
            "length": Range(1, 16, 40) if small else Range(1, 128, _POSITIONS),
        },
        gains={"*.out.weight": 0.4, "*.mlp.2.weight": 0.5},
    )
