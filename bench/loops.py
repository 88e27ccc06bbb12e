"""Times loops that stay on the GPU beside the same ones with the host launching each trip."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser

import quenchrt
from bench.measure import median_ms, relative_error

Loop = tuple[onnx.ModelProto, dict[str, Any]]
"""A model and its feeds."""
_TRIPS = 256


def _normal(*shape: int, scale: float = 1) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _model(graph: str, **weights: Any) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> loop {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def lstm(batch: int, width: int) -> Loop:
    graph = (
        f"(float[{_TRIPS},{batch},{width}] x) => (y) {{ y = LSTM<hidden_size={width}>(x, w, r) }}"
    )
    gates = _normal(2, 1, 4 * width, width, scale=width**-0.5)
    return _model(graph, w=gates[0], r=gates[1]), {"x": _normal(_TRIPS, batch, width)}


def scan(width: int = 1024) -> Loop:
    """A gated linear recurrence, as in a state-space model."""
    graph = f"""(float[{_TRIPS},{width}] x, float[{width}] start) => (last, all) {{
        last, all = Scan<num_scan_inputs=1, body = step (state, row) => (next, out) {{
            gate = Sigmoid(row) kept = Mul(gate, state) next = Add(kept, row) out = Tanh(next)
        }}>(start, x) }}"""
    return _model(graph), {"x": _normal(_TRIPS, width), "start": _normal(width)}


def greedy(width: int = 512, words: int = 4096) -> Loop:
    """A recurrent decoder that takes the likeliest token until its fuel, a tensor, is spent."""
    graph = f"""(float[1,{width}] start, float fuel) => (state, last, left, tokens) {{
        enters = Greater(fuel, zero)
        state, last, left, tokens = Loop<body = step (int64 i, bool c, h, token, f)
                                                  => (bool c2, h2, token2, f2, out) {{
            word = Gather(embedding, token) mixed = MatMul(h, w) sum = Add(mixed, word)
            h2 = Tanh(sum) logits = MatMul(h2, head) token2 = ArgMax<axis=1, keepdims=0>(logits)
            out = Identity(token2) f2 = Sub(f, one) c2 = Greater(f2, zero)
        }}>("", enters, start, first, fuel) }}"""
    model = _model(
        graph,
        embedding=_normal(words, width),
        w=_normal(width, width, scale=width**-0.5),
        head=_normal(width, words),
        first=np.array([0]),
        zero=np.array(0, np.float32),
        one=np.array(1, np.float32),
    )
    return model, {"start": _normal(1, width), "fuel": np.array(_TRIPS, np.float32)}


LOOPS: dict[str, Callable[[], Loop]] = {
    "lstm-1x256": partial(lstm, 1, 256),
    "lstm-32x512": partial(lstm, 32, 512),
    "scan": scan,
    "greedy": greedy,
}


def measure(name: str, device: str, effort: int) -> str:
    model, arrays = LOOPS[name]()
    feeds = {key: torch.tensor(x, device=device) for key, x in arrays.items()}
    times, outputs = [], []
    for on_host in "1", "0":
        os.environ["QUENCH_HOST_LOOPS"] = on_host
        engine = quenchrt.build(model, "fp16", device=device, effort=effort)
        outputs.append(engine.run(feeds).values())
        times.append(median_ms(partial(engine.run, feeds), device))
    host, gpu = times
    return f"| `{name}` | {host:.2f} | {gpu:.2f} | {host / gpu:.2f} | {_distance(*outputs):.0e} |"


def _distance(first: Any, second: Any) -> float:
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if not torch.equal(a, b)]
    return relative_error([a for a, _ in pairs], [b for _, b in pairs])


def main() -> int:
    options = argparse.ArgumentParser(prog="python -m bench.loops", description=__doc__)
    options.add_argument("--only", nargs="+", choices=LOOPS, default=list(LOOPS))
    options.add_argument("--device", default="cuda")
    options.add_argument("--effort", type=int, default=3)
    given = options.parse_args()
    print(f"| {_TRIPS} trips | By the host, ms | On the GPU, ms | Ratio | Difference |")
    print("| --- " * 5 + "|")
    for name in given.only:
        print(measure(name, given.device, given.effort), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
