"""Plants an overflow at a random layer of each workload. `check` must name that layer, and a
tolerance must repair it and leave nearly all the arithmetic in half precision."""

import argparse
import random
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import quenchrt
from bench.export import export
from bench.models import WORKLOADS

FIVE = ("segmentation", "decoder-step", "stereo-features", "reid", "estimator")
TOLERANCE = 1e-2
_LARGEST_WEIGHT = 6e4
"""Nearly the most that half precision holds."""


class Outcome(NamedTuple):
    planted: str
    named: str | None
    raised_nodes: int
    error: float
    """After the repair."""
    half_share: float
    """Of the products' operations, after the repair."""

    @property
    def ok(self) -> bool:
        return self.named == self.planted and self.error <= TOLERANCE and self.half_share >= 0.9


def plant(model: onnx.ModelProto, seed: int) -> str:
    """Magnifies one layer's result, has it stored, and scales it back. Gives the layer's name."""
    graph = model.graph
    weights = {w.name: w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
    layers = [
        (position, node)
        for position, node in enumerate(graph.node)
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights
    ]
    position, layer = random.Random(seed).choice(layers)
    gain = _LARGEST_WEIGHT / np.abs(numpy_helper.to_array(weights[layer.input[1]])).max()
    constants = {
        "gain": np.array(gain, np.float32),
        "back": np.array([-1]),
        "mean": np.full((2, 8), 0.5, np.float32),
    }
    graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in constants.items()
    )
    # Not the bias: the compiler would see so large a constant, and keep the result in float32.
    before = helper.make_node("Mul", [layer.input[1], "gain"], ["magnified"])
    layer.input[1] = "magnified"
    result, layer.output[0] = layer.output[0], "large"
    # A plain division would join the layer's kernel. A product must read the result from memory.
    after = [
        helper.make_node("Unsqueeze", ["large", "back"], ["item"]),
        helper.make_node("Concat", ["item", "item"], ["pair"], axis=-1),
        helper.make_node("MatMul", ["pair", "mean"], ["copies"]),
        helper.make_node("ReduceMean", ["copies"], ["same"], axes=[-1], keepdims=0),
        helper.make_node("Div", ["same", "gain"], [result]),
    ]
    for node in reversed(after):
        graph.node.insert(position + 1, node)
    graph.node.insert(position, before)
    return str(layer.name)


def _half_share(engine: quenchrt.Engine, feeds: Mapping[str, Any]) -> float:
    steps = engine.profile(feeds)
    half = sum(step["operations"] for step in steps if step["precision"] == "fp16")
    return float(half / sum(step["operations"] for step in steps))


def try_workload(name: str, path: Path, small: bool, seed: int, device: str) -> Outcome:
    """`path` is the workload as exported, at an opset from 13 to 17."""
    workload = WORKLOADS[name](small)
    model = onnx.load(path)
    planted = plant(model, seed)
    feeds = {key: feed.numpy() for key, feed in workload.feeds(workload.opt_sizes()).items()}
    shapes = {key: feed.shape for key, feed in feeds.items()}
    content = model.SerializeToString()
    fault = quenchrt.check(quenchrt.build(content, "fp16", shapes, device), [feeds]).fault
    repaired = quenchrt.build(content, "fp16", shapes, device, TOLERANCE, [feeds])
    return Outcome(
        planted,
        fault.node if fault and fault.kind == "overflow" else None,
        len(repaired.inspect()["node_precisions"]),
        max(quenchrt.check(repaired, [feeds]).errors.values()),
        _half_share(repaired, feeds),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=FIVE)
    parser.add_argument("--small", action="store_true", help="use each model's small form")
    parser.add_argument("--layers", type=int, default=1, help="how many to try in each workload")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    failures = 0
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            export(WORKLOADS[name](arguments.small), path, opset=17)
            for seed in range(arguments.layers):
                outcome = try_workload(name, path, arguments.small, seed, arguments.device)
                print("ok    " if outcome.ok else "FAILED", name, outcome, flush=True)
                failures += not outcome.ok
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
