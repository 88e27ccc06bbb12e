"""Writes a workload as an ONNX file, with either of PyTorch's exporters."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.workload import Workload

EXPORTERS = ("torchscript", "dynamo")
_OLDEST_DYNAMO_OPSET = 18


def export(
    workload: Workload,
    path: Path,
    exporter: str = "torchscript",
    opset: int | None = None,
    device: str = "cpu",
) -> None:
    _trace(workload, workload.module().to(device), path, exporter, opset, device)


def export_graph(workload: Workload, module: nn.Module, path: Path, device: str) -> None:
    """Leaves the weights as further inputs, under PyTorch's names."""
    # The last keeps the exporter from merging weights whose values are equal.
    options = {
        "export_params": False,
        "do_constant_folding": False,
        "keep_initializers_as_inputs": True,
    }
    _trace(workload, module, path, "torchscript", None, device, **options)


def _trace(
    workload: Workload,
    module: nn.Module,
    path: Path,
    exporter: str,
    opset: int | None,
    device: str,
    **options: Any,
) -> None:
    # Tracing runs the model, so the sizes are small. Sizes of 1, or equal ones, would be taken
    # for facts about the model.
    sizes = {axis: max(span.min, 2) + i for i, (axis, span) in enumerate(workload.ranges.items())}
    dynamic = {
        entry.name: {i: axis for i, axis in enumerate(entry.axes) if isinstance(axis, str)}
        for entry in workload.inputs
    }
    dynamo = exporter == "dynamo"
    # The fused form of nn.MultiheadAttention has no ONNX spelling.
    torch.backends.mha.set_fastpath_enabled(False)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(feed.to(device) for feed in workload.feeds(sizes).values()),
            str(path),
            input_names=list(dynamic),
            output_names=list(workload.outputs),
            opset_version=opset or max(workload.opset, _OLDEST_DYNAMO_OPSET if dynamo else 0),
            dynamo=dynamo,
            dynamic_axes=None if dynamo else dynamic,
            dynamic_shapes=tuple(dynamic.values()) if dynamo and sizes else None,
            external_data=False,
            verbose=False,
            **options,
        )
