"""Builds models of very many nodes, and one with over 2 GB of weights, and checks their results."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper, parser

import quenchrt

HEADER = '<ir_version: 9, opset_import: ["": 18]>'
WIDTH = 32
# As exporters write it, with the shapes computed in the graph. `@` is the layer's number.
LAYER = """
    n@ = LayerNormalization(x@, gain@) shape@ = Shape(n@) lead@ = Shape<end=2>(n@)
    split@ = Concat<axis=0>(lead@, heads)
    q1_@ = MatMul(n@, wq@) q2_@ = Reshape(q1_@, split@) q@ = Transpose<perm=[0,2,1,3]>(q2_@)
    k1_@ = MatMul(n@, wk@) k2_@ = Reshape(k1_@, split@) k@ = Transpose<perm=[0,2,3,1]>(k2_@)
    v1_@ = MatMul(n@, wv@) v2_@ = Reshape(v1_@, split@) v@ = Transpose<perm=[0,2,1,3]>(v2_@)
    s@ = MatMul(q@, k@) p@ = Softmax(s@) a@ = MatMul(p@, v@) b@ = Transpose<perm=[0,2,1,3]>(a@)
    c@ = Reshape(b@, shape@) d@ = MatMul(c@, wo@) e@ = Add(x@, d@)
    f@ = LayerNormalization(e@, gain@) g@ = MatMul(f@, wi@) h@ = Relu(g@) i@ = MatMul(h@, wj@)
"""


def transformer(nodes: int) -> onnx.ModelProto:
    layers = nodes // (LAYER.count(" = ") + 1)
    body = "".join(f"{LAYER} x{i + 1} = Add(e@, i@)".replace("@", str(i)) for i in range(layers))
    model = parser.parse_model(f"{HEADER} g (float[n,t,{WIDTH}] x0) => (x{layers}) {{ {body} }}")
    random = np.random.default_rng(0)
    weights: dict[str, NDArray[Any]] = {"heads": np.array([4, WIDTH // 4])}
    for i in range(layers):
        weights[f"gain{i}"] = 1 + random.standard_normal(WIDTH, np.float32) / 10
        for name in "qkvoij":
            weights[f"w{name}{i}"] = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def many_nodes(nodes: int, device: str) -> bool:
    model = transformer(nodes)
    start = time.perf_counter()
    engine = quenchrt.build(model.SerializeToString(), "fp32", device=device)
    print(
        f"{len(model.graph.node)} nodes: built in {time.perf_counter() - start:.1f} s", flush=True
    )
    (y,) = engine.run({"x0": np.ones((2, 5, WIDTH), np.float32)}).values()
    return bool(np.isfinite(y).all())


def heavy_weights(device: str) -> bool:
    """One table, which is both looked up and multiplied by, as a language model's is."""
    rows, columns = 600_000, 1024
    model = parser.parse_model(
        f"{HEADER} g (int64[n] at) => (y) {{ e = Gather(table, at) y = Gemm<transB=1>(e, table) }}"
    )
    weight = model.graph.initializer.add(name="table", dims=[rows, columns])
    weight.data_type, weight.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="table.bin")
    table = np.random.default_rng(0).random((rows, columns), np.float32)
    at = np.array([0, rows - 1, 555_555])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.tofile(folder / "table.bin")
        onnx.save(model, folder / "model.onnx")
        start = time.perf_counter()
        quenchrt.build(folder / "model.onnx", "fp32", device=device).save(folder / "model.plan")
        y = quenchrt.load(folder / "model.plan", device).run({"at": at})["y"]
    seconds = time.perf_counter() - start
    print(f"{table.nbytes / 1e9:.2f} GB: built, saved, loaded and run in {seconds:.1f} s")
    return np.allclose(y, table[at] @ table.T, rtol=1e-4)


def main() -> int:
    options = argparse.ArgumentParser(prog="python -m bench.large", description=__doc__)
    options.add_argument("--device", default="cpu")
    device = options.parse_args().device
    results = [many_nodes(nodes, device) for nodes in (15_000, 30_000, 60_000)]
    results.append(heavy_weights(device))
    print("the results are right" if all(results) else "a result is WRONG")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
