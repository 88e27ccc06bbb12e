"""PyTorch's conv3d in ONNX. The exporter's own makes up a misshapen bias where there is none."""

from collections.abc import Sequence
from typing import Any

import onnxscript

op: Any = onnxscript.opset23


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    is_batched = len(input.shape) == 5
    result = op.Conv(
        input if is_batched else op.Unsqueeze(input, [0]),
        weight,
        bias,
        strides=_for_each_axis(stride),
        pads=2 * _for_each_axis(padding),
        dilations=_for_each_axis(dilation),
        group=groups,
    )
    return result if is_batched else op.Squeeze(result, [0])


def _for_each_axis(values: Sequence[int]) -> list[int]:
    return list(values) * (3 // len(values))
