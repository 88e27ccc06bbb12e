"""Small files that would take all time or memory, and those that fuzzing found to do harm."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import quenchrt

OPSETS = 'opset_import: ["": 23, "own": 1]'


def build(text, **weights):
    model = parser.parse_model(f"<ir_version: 10, {OPSETS}> model {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return quenchrt.build(model.SerializeToString(), device="cpu")


def chain(length, link):
    return " ".join(link.format(i=i, j=i + 1, odd=i % 2) for i in range(length))


def test_the_rank_is_limited_however_it_grows():
    with pytest.raises(quenchrt.Error, match="65 axes, but the limit is 64"):
        build(f"(int64[1,1] x0) => (x30) {{ {chain(30, 'x{j} = Gather(x{i}, x{i})')} }}")
    with pytest.raises(quenchrt.Error, match="the limit is 64"):
        build("(float[1] x) => (y) { y = Unsqueeze(x, axes) }", axes=np.arange(300_000))


def test_the_number_of_inputs_is_limited():
    inputs = ",".join(f"float x{i}" for i in range(10_001))
    with pytest.raises(quenchrt.Error, match="10001 inputs"):
        build(f"({inputs}) => (y) {{ y = Neg(x0) }}")


def test_a_vast_constant_is_not_evaluated():
    with pytest.raises(quenchrt.Error, match=r"NonZero.*the limit is 16777216"):
        build("() => (y) { r = Range(a, b, c)  y = NonZero(r) }", a=0, b=2**30, c=1)
