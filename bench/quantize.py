"""Makes an INT8 file with ONNX Runtime's quantizers, as its guide advises."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx


def quantize(model: Path, target: Path, feeds: Mapping[str, Any]) -> None:
    """A model with convolutions is calibrated on the feeds, and gets Q/DQ pairs. Any other is
    quantized dynamically. Activations are unsigned, and weights have a scale for each channel."""
    from onnxruntime import quantization

    nodes = onnx.load(model, load_external_data=False).graph.node
    if any(node.op_type == "Conv" for node in nodes):
        samples = iter([feeds])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            model, target, reader, per_channel=True, activation_type=unsigned
        )
    else:
        quantization.quantize_dynamic(model, target, per_channel=True)
