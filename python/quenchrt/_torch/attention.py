"""PyTorch's scaled_dot_product_attention in ONNX, in a form that Quench makes one kernel of.

The exporter's own takes only four axes, and gives a query that may see no key the mean of the
values where PyTorch gives zeros. ONNX's Attention pads a mask that PyTorch broadcasts over keys.
"""

import math
from typing import Any

import onnxscript
from onnx import TensorProto

op: Any = onnxscript.opset23  # Its annotations are for scripts, not for a trace's values.


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    rank = len(key.shape)
    wide = TensorProto.DOUBLE if query.dtype == TensorProto.DOUBLE else TensorProto.FLOAT

    def widened(x: Any) -> Any:
        return op.Cast(x, to=wide)

    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if scale is None:
        scores = op.Div(widened(scores), op.Sqrt(widened(op.Shape(query, start=-1))))
    else:
        scores = op.Mul(widened(scores), scale)

    minus_infinity = widened(op.Constant(value_float=-math.inf))
    hidden = None
    if attn_mask is not None and attn_mask.dtype == TensorProto.BOOL:
        hidden = op.Not(attn_mask)
    elif attn_mask is not None:
        scores = op.Add(scores, widened(attn_mask))
    if is_causal:
        true = op.Cast(minus_infinity, to=TensorProto.BOOL)
        later = op.Trilu(op.Expand(true, op.Shape(scores, start=-2)), 1)
        hidden = later if hidden is None else op.Or(hidden, later)

    if hidden is None:
        weights = op.Softmax(scores, axis=-1)
    else:
        weights = op.Softmax(op.Where(hidden, minus_infinity, scores), axis=-1)
        weights = op.Where(hidden, 0.0, weights)
    if dropout_p:
        weights, _ = op.Dropout(weights, dropout_p, True)
    return op.MatMul(op.CastLike(weights, value), value)


def _repeat_heads(x: Any, query: Any) -> Any:
    """Consecutive heads of the queries share one of the keys and values."""
    heads = op.Shape(query, start=-3, end=-2)
    sharing = op.Div(heads, op.Shape(x, start=-3, end=-2))
    matrix = op.Shape(x, start=-2)
    repeated = op.Expand(op.Unsqueeze(x, [-3]), op.Concat(sharing, matrix, axis=0))
    return op.Reshape(repeated, op.Concat(op.Shape(x, end=-3), heads, matrix, axis=0))
