"""One token of a decoder with layers of Llama-3-8B's sizes: 4-bit weights beside FP16.

Both files are spelled as ONNX Runtime's GenAI builder writes them, and hold the same weights.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

import quenchrt
from bench.measure import call_ms, relative_error

_CACHED = 1023
"""The tokens in the cache at the last timed step."""
_STEPS = 100
_LARGEST_ERROR = 1e-2
_TYPES = {torch.float16: TensorProto.FLOAT16, torch.uint8: TensorProto.UINT8}


class Config(NamedTuple):
    depth: int = 4
    block: int = 32
    width: int = 4096
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    hidden: int = 14336
    vocabulary: int = 32000


class _Writer:
    """Nodes, and their weights in a file beside the model's."""

    def __init__(self, path: Path, config: Config, packed: bool, device: str) -> None:
        self.path, self.config, self.packed, self.device = path, config, packed, device
        self.random = torch.Generator(device).manual_seed(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, device=self.device)

    def weight(self, values: Tensor) -> str:
        tensor = TensorProto(
            name=f"weight{len(self.weights)}",
            data_type=_TYPES[values.dtype],
            dims=values.shape,
            data_location=TensorProto.EXTERNAL,
        )
        data = self.path.with_suffix(".data")
        with data.open("ab") as file:
            place = {"location": data.name, "offset": file.tell(), "length": values.nbytes}
            file.write(values.contiguous().cpu().numpy().data)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return tensor.name

    def node(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op_type, inputs, [name], name, None, domain, **attributes)
        )
        return name

    def norm(self, x: str) -> str:
        gains = self.weight((0.7 + 0.6 * self.uniform(self.config.width)).half())
        return self.node("SimplifiedLayerNormalization", x, gains, epsilon=1e-5)

    def linear(self, x: str, k: int, n: int) -> str:
        block = self.config.block
        codes = (1 + 15 * self.uniform(n, k // block, block)).byte().clamp(max=15)
        scales = ((0.5 + self.uniform(n, k // block)) / (4.5 * k**0.5)).half()
        if not self.packed:
            weights = (codes.half() - 8) * scales[..., None]
            return self.node("MatMul", x, self.weight(weights.view(n, k).T))
        pairs = self.weight(codes[..., ::2] | codes[..., 1::2] << 4)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": block}
        return self.node(
            "MatMulNBits", x, pairs, self.weight(scales), domain="com.microsoft", **sizes
        )

    def layer(self, x: str, i: int, positions: list[str]) -> str:
        _, _, width, heads, key_heads, size, hidden, _ = self.config
        normed = self.norm(x)
        qkv = [self.linear(normed, width, count * size) for count in (heads, key_heads, key_heads)]
        attended = self.node(
            "GroupQueryAttention",
            *(*qkv, f"past.{i}.key", f"past.{i}.value", *positions),
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=key_heads,
            do_rotary=1,
        )
        self.nodes[-1].output.extend([f"present.{i}.key", f"present.{i}.value"])
        x = self.node("Add", x, self.linear(attended, heads * size, width))
        normed = self.norm(x)
        gate, up = (self.linear(normed, width, hidden) for _ in range(2))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.node("Add", x, self.linear(gated, hidden, width))


def _caches(config: Config, prefix: str) -> list[str]:
    return [f"{prefix}.{i}.{kind}" for i in range(config.depth) for kind in ("key", "value")]


def write_decoder(path: Path, config: Config, packed: bool, device: str) -> None:
    writer = _Writer(path, config, packed, device)
    angles = 6 * writer.uniform(2 * _CACHED, config.head_size // 2)
    tables = [writer.weight(table.half()) for table in (angles.cos(), angles.sin())]
    lengths = writer.node("Shape", "past.0.key", start=2, end=3)
    total = writer.node("Add", lengths, writer.node("Constant", value_int=1))
    positions = [writer.node("Cast", count, to=TensorProto.INT32) for count in (lengths, total)]
    x = "x"
    for i in range(config.depth):
        x = writer.layer(x, i, positions + tables)
    logits = writer.linear(writer.norm(x), config.width, config.vocabulary)

    port, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    cache: list[int | str] = [1, config.key_heads, "cached", config.head_size]
    inputs = [port("x", half, [1, 1, config.width])]
    inputs += [port(name, half, cache) for name in _caches(config, "past")]
    outputs = [port(name, half, None) for name in (logits, *_caches(config, "present"))]
    graph = helper.make_graph(writer.nodes, "decoder", inputs, outputs, writer.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def build(path: Path, device: str, effort: int = 3) -> quenchrt.Engine:
    shapes = {"cached": (_CACHED // 2, _CACHED, 2 * _CACHED - 1)}
    return quenchrt.build(
        path, "fp16", shapes, device, state={"present.*": "past.*"}, effort=effort
    )


def feeds_for(config: Config, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    cache = (1, config.key_heads, _CACHED - _STEPS, config.head_size)
    feeds = {name: torch.randn(cache) for name in _caches(config, "past")}
    feeds["x"] = torch.randn(1, 1, config.width)
    return {name: feed.half().to(device) for name, feed in feeds.items()}


class Result(NamedTuple):
    ms: float
    weight_bytes: int
    logits: Tensor


def measure(engine: quenchrt.Engine, feeds: dict[str, Tensor], device: str) -> Result:
    sequence = engine.sequence()
    (logits,) = sequence.run(feeds).values()
    step = partial(sequence.run, {"x": feeds["x"]})
    ms = statistics.median(call_ms(step, device) for _ in range(_STEPS))
    return Result(ms, engine.inspect()["weight_bytes"], logits)


def report(half: Result, packed: Result) -> bool:
    """Gives whether their logits agree."""
    for name, result in ("fp16", half), ("4-bit", packed):
        rate = result.weight_bytes / result.ms / 1e6
        print(f"{name}: {result.ms:.3f} ms, {result.weight_bytes >> 20} MiB, {rate:.0f} GB/s")
    error = relative_error([packed.logits], [half.logits])
    share = packed.weight_bytes / half.weight_bytes
    print(
        f"{half.ms / packed.ms:.2f} times as fast in {share:.1%} of the memory, error {error:.1e}"
    )
    return error <= _LARGEST_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=4, help="the number of layers")
    parser.add_argument("--block", type=int, default=32, help="the weights that share a scale")
    arguments = parser.parse_args()
    config = Config(arguments.depth, arguments.block)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = []
    for packed in False, True:
        with tempfile.TemporaryDirectory() as folder:
            write_decoder(Path(folder, "step.onnx"), config, packed, device)
            engine = build(Path(folder, "step.onnx"), device)
        results.append(measure(engine, feeds_for(config, device), device))
    raise SystemExit(0 if report(*results) else 1)


if __name__ == "__main__":
    main()
