"""Assertions, and outputs that are shapes."""

import numpy as np
import pytest
import torch
from tensorrt_layers import Layers, out, randn
from tensorrt_script import run

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

Op = trt.ElementWiseOperation


def assert_equal_shapes(net, a, b):
    equal = net.add_elementwise(out(net.add_shape(a)), out(net.add_shape(b)), Op.EQUAL)
    return net.add_assertion(out(equal), "the {shapes} agree")


def test_an_assertion_that_is_false_fails_the_build():
    net = Layers()
    a, b = net.input(randn(2, 3)), net.input(randn(2, 4))
    layer = assert_equal_shapes(net, a, b)
    assert (layer.num_outputs, layer.message) == (0, "the {shapes} agree")
    net.mark_output(out(net.add_identity(a)))
    assert net.plan() is None
    assert '"the {shapes} agree" must hold' in net.logger.take()


def test_an_assertion_is_checked_for_each_shape(device):
    net, x = Layers(device), randn(2, 3)
    a, b = net.input(x, dynamic=[0]), net.input(x, dynamic=[0])
    assert_equal_shapes(net, a, b)
    net.expect(out(net.add_unary(a, trt.UnaryOperation.NEG)), -x)
    context = net.check().create_execution_context()

    assert context.set_input_shape("x0", (4, 3)) and context.set_input_shape("x1", (3, 3))
    memory = torch.zeros(3, 12, device=device)
    assert not context.execute_v2([row.data_ptr() for row in memory])
    assert '"the {shapes} agree" must hold' in net.logger.take()
    run(context, device, x0=np.ones((4, 3)), x1=np.ones((4, 3)))


def test_a_shape_output_is_known_on_the_host_before_the_run(device):
    net = Layers(device)
    x = net.input(randn(2, 3), dynamic=[0])
    doubled = out(net.add_concatenation([x, x]))
    shape = out(net.add_shape(doubled))
    volume = out(net.add_reduce(shape, trt.ReduceOperation.PROD, 1, False))
    shape.name, doubled.name, volume.name, volume.dtype = "shape", "y", "volume", trt.int32
    assert net.mark_output_for_shapes(shape)
    net.mark_output(doubled)
    assert net.mark_output_for_shapes(volume)
    assert not net.mark_output_for_shapes(x) and not net.unmark_output_for_shapes(doubled)
    assert "cannot be a shape output" in net.logger.take()

    engine = net.engine(**net.ranges)
    assert list(engine) == ["x0", "shape", "y", "volume"]
    assert [engine.get_tensor_shape(name) for name in ("shape", "volume")] == [(2,), ()]
    assert engine.get_tensor_location("shape") == trt.TensorLocation.HOST
    context = engine.create_execution_context()
    sizes, count = np.zeros(2, np.int64), np.zeros((), np.int32)
    context.set_tensor_address("shape", sizes.ctypes.data)
    context.set_input_shape("x0", (5, 3))
    assert context.infer_shapes() == []
    assert sizes.tolist() == context.get_shape("shape") == [10, 3]

    context.set_input_shape("x0", (4, 3))
    ones, y = torch.ones(4, 3, device=device), torch.zeros(8, 3, device=device)
    assert context.execute_v2([ones.data_ptr(), sizes.ctypes.data, y.data_ptr(), count.ctypes.data])
    assert (sizes.tolist(), count.item(), y.sum().item()) == ([8, 3], 24, 24)


def test_a_shape_output_that_data_decides_comes_with_the_run(device):
    net, x = Layers(device), torch.tensor([0.0, 2, 0, 3, 4])
    assert net.mark_output_for_shapes(out(net.add_shape(out(net.add_non_zero(net.input(x))))))
    context, sizes, x = net.engine().create_execution_context(), np.zeros(2, np.int64), x.to(device)
    assert context.execute_v2([x.data_ptr(), sizes.ctypes.data])
    assert sizes.tolist() == [1, 3]


def test_a_short_list_whose_nonzeros_are_found_is_no_shape_input(device):
    net, x = Layers(device), torch.tensor([0, 2, 0, 3, 4], dtype=torch.int32)
    net.mark_output(out(net.add_non_zero(net.input(x))))
    engine = net.engine()

    assert not engine.is_shape_inference_io("x0")
    assert engine.get_tensor_location("x0") == trt.TensorLocation.DEVICE
