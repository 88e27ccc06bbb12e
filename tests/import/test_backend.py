import numpy as np
import pytest
from onnx import helper, parser

import quenchrt
from quenchrt import backend

RESHAPE = parser.parse_model(
    """<ir_version: 9, opset_import: ["": 18]>
    model (float[6] x, int64[2] shape) => (float[a,b] y) { y = Reshape(x, shape) }"""
)


def test_an_input_that_gives_a_shape_may_change_between_runs():
    prepared = backend.prepare(RESHAPE, "CPU")
    x = np.arange(6, dtype=np.float32)
    for shape in (2, 3), (6, 1), (2, 3):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
    assert prepared.fixed_inputs == []


def test_an_input_that_gives_axes_gets_an_engine_for_each_value():
    model = parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]>
        model (float[2,3] x, int64[1] axes) => (float[a,b] y) { y = ReduceSum(x, axes) }"""
    )
    prepared = backend.prepare(model, "CPU")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    for axis in 0, 1, 0:
        (y,) = prepared.run([x, np.array([axis])])
        np.testing.assert_array_equal(y, x.sum(axis, keepdims=True))
    assert prepared.fixed_inputs == ["axes"]


def test_run_node():
    (y,) = backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.int32([1, -2])])
    np.testing.assert_array_equal(y, np.int32([-1, 2]), strict=True)


def test_wrong_inputs_are_named():
    prepared = backend.prepare(RESHAPE, "CPU")
    with pytest.raises(quenchrt.Error, match="takes 2 inputs, not 1"):
        prepared.run([np.zeros(6, np.float32)])
    with pytest.raises(quenchrt.Error, match=r"\['x', 'shape'\], not \['z'\]"):
        prepared.run({"z": np.zeros(6, np.float32)})


def test_supports_device():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
