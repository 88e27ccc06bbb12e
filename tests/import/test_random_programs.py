"""Random nests of branches, loops and selections, against ONNX Runtime.

Every value is a matrix of small whole numbers with three columns, so results are exact. The few
kinds of move make the same node appear inside and outside a branch or a loop, which is what tries
the cutting into segments. QUENCH_TEST_GRAPHS and QUENCH_TEST_SEED choose other programs.
"""

import os
import random

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import quenchrt

FIRST = int(os.environ.get("QUENCH_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("QUENCH_TEST_GRAPHS", "40")))
DEEPEST = 3
CONSTANTS = {
    "zero": np.array(0),
    "two": np.array(2),
    "four": np.array(4),
    "rows": np.array([0]),
    "longest": np.array([9]),
    "naught": np.float32(0),
    "seven": np.float32(7),
    "yes": np.array(True),
    "mix": np.float32([[1, -1, 0], [0, 2, 1], [-1, 0, 1]]),
}


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 3])


def scalar(name, dtype):
    return helper.make_tensor_value_info(name, dtype, [])


class Block:
    """A graph in the making, which sees the matrices of the graphs around it."""

    def __init__(self, dice, values, depth=0):
        self.dice, self.values, self.depth = dice, list(values), depth
        self.nodes = []

    def name(self):
        return f"t{self.dice.getrandbits(48):x}"

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def any(self):
        return self.dice.choice(self.values[-3:] if self.dice.random() < 0.5 else self.values)

    def small(self, x):
        return self.node("Mod", x, "seven", fmod=1)

    def row(self):
        return self.small(self.node("ReduceSum", self.any(), "rows"))

    def count(self):
        """From 0 to 3, by the data or by a size."""
        if self.dice.random() < 0.5:
            number = self.node("Size", self.any())
        else:
            total = self.node("ReduceSum", self.any(), keepdims=0)
            number = self.node("Cast", total, to=TensorProto.INT64)
        return self.node("Mod", number, "four")

    def condition(self):
        return self.node("Less", self.count(), "two")

    def negate(self):
        return [self.node("Neg", self.any())]

    def add(self):
        return [self.small(self.node("Add", self.any(), self.row()))]

    def multiply(self):
        return [self.small(self.node("MatMul", self.any(), "mix"))]

    def join(self):
        joined = self.node("Concat", self.any(), self.any(), axis=0)
        return [self.node("Slice", joined, "rows", "longest", "rows")]

    def select(self):
        x = self.any()
        keep = self.node("Greater", self.node("Gather", x, "zero", axis=1), "naught")
        return [self.node("Compress", x, keep, axis=0)]

    def cut(self):
        start = self.node("Unsqueeze", self.count(), "rows")
        return [self.node("Slice", self.any(), start, "longest", "rows")]

    def branch(self):
        sides = {}
        for side in "then_branch", "else_branch":
            inner = Block(self.dice, self.values, self.depth + 1).grow(self.dice.randint(0, 3))
            sides[side] = inner.graph([], [matrix(inner.result()) for _ in range(2)])
        return self.node("If", self.condition(), outputs=2, **sides)

    def loop(self):
        trip, holds, *state = (self.name() for _ in range(4))
        inner = Block(self.dice, self.values + state, self.depth + 1).grow(self.dice.randint(1, 3))
        goes_on = inner.condition() if self.dice.random() < 0.4 else inner.node("Identity", holds)
        layer = inner.node("Squeeze", inner.row(), "rows")
        body = inner.graph(
            [scalar(trip, TensorProto.INT64), scalar(holds, TensorProto.BOOL), *map(matrix, state)],
            [
                scalar(goes_on, TensorProto.BOOL),
                *(matrix(inner.result()) for _ in state),
                helper.make_tensor_value_info(layer, TensorProto.FLOAT, [3]),
            ],
        )
        limit = "two" if self.dice.random() < 0.25 else self.count()
        return self.node("Loop", limit, "yes", self.any(), self.any(), outputs=3, body=body)

    def grow(self, count):
        moves = [self.negate, self.add, self.multiply, self.join, self.select, self.cut]
        moves += [self.branch, self.loop] * (self.depth < DEEPEST)
        for _ in range(count):
            self.values += self.dice.choice(moves)()
        return self

    def result(self):
        return self.node("Identity", self.any())

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, self.name(), inputs, outputs)


def random_model(seed):
    block = Block(random.Random(seed), ["x", "y"]).grow(6)
    graph = block.graph([matrix("x"), matrix("y")], [matrix(block.result()) for _ in range(4)])
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in CONSTANTS.items())
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_onnx_runtime(seed, device):
    model = random_model(seed)
    engine = quenchrt.build(model, "fp32", device=device, effort=0)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options)
    numbers = np.random.default_rng(seed)
    for sizes in (5, 2), (1, 1), (3, 8), (0, 4), (6, 6):
        x, y = (numbers.integers(-6, 7, (size, 3)).astype(np.float32) for size in sizes)
        feeds = {"x": x, "y": y}
        for got, expected in zip(engine.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
