"""In eval mode, Dynamo traces PyTorch's own attention layers as single operators that have no ONNX
form. These functions compute the same from ordinary ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

_KEY_PADDING = 1  # The type of a mask that is [batch, keys].


def unfuse(module: GraphModule) -> None:
    for fused, plain in (
        (torch._native_multi_head_attention, multi_head_attention),
        (torch._transformer_encoder_layer_fwd, encoder_layer),
    ):
        for node in module.graph.find_nodes(op="call_function", target=fused):
            node.target = plain
    module.recompile()


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True
        )
    )
    visible = None
    if mask is not None:  # Whatever is not zero hides a key, in a mask of floats too.
        visible = ~(mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool()
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if visible is None else scores.where(visible, -torch.inf)).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = F.scaled_dot_product_attention(q, k, v, visible)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias, is_gelu, norm_first, epsilon, *rest = arguments
    gain_1, shift_1, gain_2, shift_2, weight_1, bias_1, weight_2, bias_2, mask, mask_type = rest

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[
            0
        ]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, weight_1, bias_1)
        return F.linear(F.gelu(hidden) if is_gelu else F.relu(hidden), weight_2, bias_2)

    for block, gain, shift in (attend, gain_1, shift_1), (feed_forward, gain_2, shift_2):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, epsilon)
    return x
