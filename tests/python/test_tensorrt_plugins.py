"""Plugins that are written in Python, on the CPU, where their addresses are of host memory."""

import copy
import ctypes

import numpy as np
import pytest
import torch
from tensorrt_script import Script, bind, run

import quenchrt
from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")


def view(address, desc):
    pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tuple(desc.dims))


class Wrap:
    """Pads the last axis circularly."""

    num_outputs, plugin_version, plugin_namespace = 1, "1", ""

    def __init__(self, width):
        self.width = int(width)

    def clone(self):
        return copy.copy(self)

    def padded(self, shape, builder):
        shape = trt.DimsExprs(shape)
        shape[1] = builder.operation(
            trt.DimensionOperation.SUM, shape[1], builder.constant(2 * self.width)
        )
        return shape

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        x = view(inputs[0], input_desc[0])
        if np.isnan(x).any():
            raise ValueError("no NaN here")
        view(outputs[0], output_desc[0])[:] = np.pad(x, [(0, 0), (self.width,) * 2], "wrap")


class WrapV2(Wrap, trt.IPluginV2DynamicExt):
    plugin_type = "WrapV2"

    def get_output_datatype(self, index, input_types):
        return input_types[0]

    def get_output_dimensions(self, index, inputs, builder):
        return self.padded(inputs[0], builder)

    def supports_format_combination(self, position, in_out, num_inputs):
        return in_out[position].type == trt.float32

    def serialize(self):
        return str(self.width).encode()


class WrapV3(
    Wrap, trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
):
    plugin_name = "WrapV3"

    def get_capability_interface(self, type):
        return self

    def get_output_data_types(self, input_types):
        return input_types

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [self.padded(inputs[0], builder)]

    def supports_format_combination(self, position, in_out, num_inputs):
        return in_out[position].desc.type == trt.float32

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([trt.PluginField("width", np.int32([self.width]))])

    def attach_to_context(self, context):
        return self.clone()


class Creator:
    plugin_version = "1"
    field_names = trt.PluginFieldCollection(
        [trt.PluginField("width", np.array([]), trt.PluginFieldType.INT32)]
    )

    def create_plugin(self, name, fields, phase=None):
        return self.kind(fields[0].data[0])


class CreatorV2(Creator, trt.IPluginCreator):
    name, kind = "WrapV2", WrapV2

    def deserialize_plugin(self, name, data):
        return WrapV2(data)


class CreatorV3(Creator, trt.IPluginCreatorV3One):
    name, kind = "WrapV3", WrapV3


@pytest.fixture(scope="module", params=[CreatorV2, CreatorV3])
def creator(request):
    registry, creator = trt.get_plugin_registry(), request.param()
    assert registry.register_creator(creator, "")
    assert not registry.register_creator(request.param(), "")
    assert registry.get_creator(creator.name, "1") is creator
    return creator


def check(script):
    context = script.engine(x=((1, 2), (2, 4), (4, 9))).create_execution_context()
    for shape in (1, 2), (4, 9):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_array_equal(run(context, x=x)["y"], np.pad(x, [(0, 0), (2, 2)], "wrap"))
    tensors = bind(context, x=x * np.nan)
    assert not context.execute_v2([tensor.data_ptr() for tensor in tensors.values()])
    assert "no NaN here" in script.logger.take()


def test_as_a_layer(creator):
    script = Script()
    x, plugin = script.network.add_input("x", trt.float32, (-1, -1)), creator.kind(2)
    if isinstance(plugin, trt.IPluginV3):
        layer = script.network.add_plugin_v3([x], [], plugin)
    else:
        layer = script.network.add_plugin_v2([x], plugin)
    layer.get_output(0).name = "y"
    script.network.mark_output(layer.get_output(0))
    check(script)


def test_as_an_onnx_node(creator, write_model):
    check(
        Script(
            write_model(f"(float[n,m] x) => (float[n,k] y) {{ y = {creator.name}<width = 2>(x) }}")
        )
    )


class Cycle(WrapV3):
    """Repeats its input's elements, to fill the shape that a shape input gives."""

    plugin_name = "Cycle"

    def get_output_shapes(self, inputs, shape_inputs, builder):
        assert len(inputs) == 1
        return shape_inputs

    def configure_plugin(self, inputs, outputs):
        self.width = trt.volume(outputs[0].max)

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        y = view(outputs[0], output_desc[0])
        assert (len(inputs), y.size <= self.width) == (1, True)
        y[:] = np.resize(view(inputs[0], input_desc[0]), y.shape)


class CycleCreator(CreatorV3):
    name, kind = "Cycle", Cycle


@pytest.mark.parametrize("is_parsed", [False, True])
def test_a_shape_input_gives_the_sizes_of_an_output(write_model, is_parsed):
    trt.get_plugin_registry().register_creator(CycleCreator())
    if is_parsed:
        text = """(int64[2] size, float[3] x) => (float[n,m] y) {
            y = Cycle<width = 0, tensorrt_plugin_shape_input_indices = [0]>(size, x)
        }"""
        script = Script(write_model(text))
    else:
        script = Script()
        size = script.network.add_input("size", trt.int64, (2,))
        x = script.network.add_input("x", trt.float32, (3,))
        script.network.mark_output(
            script.network.add_plugin_v3([x], [size], Cycle(0)).get_output(0)
        )
        script.network.get_output(0).name = "y"
    script.add_profile().set_shape_input("size", (1, 1), (2, 2), (4, 5))
    context, x = script.engine().create_execution_context(), np.float32([1, 2, 3])
    for shape in (2, 1), (4, 5):
        np.testing.assert_array_equal(run(context, size=shape, x=x)["y"], np.resize(x, shape))

    # A node is configured again, whereas a layer's plugin was configured by the build.
    tensors = bind(context, size=(9, 9), x=x)
    assert context.execute_v2([each.data_ptr() for each in tensors.values()]) == is_parsed
    assert ("wider profile" in script.logger.take()) != is_parsed


def test_the_last_holder_releases_a_resource():
    events = []

    class Resource(trt.IPluginResource):
        def clone(self):
            events.append("clone")
            return Resource()

        def release(self):
            events.append("release")

    registry = trt.get_plugin_registry()
    first = registry.acquire_plugin_resource("shared", Resource())
    assert registry.acquire_plugin_resource("shared", Resource()) is first
    assert (registry.release_plugin_resource("shared"), events) == (0, ["clone"])
    assert (registry.release_plugin_resource("shared"), events) == (0, ["clone", "release"])
    assert registry.release_plugin_resource("shared") == -1


class DeviceCopy(WrapV3):
    """Its form of copying takes only device memory."""

    plugin_name = "DeviceCopy"

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        arguments = outputs[0], inputs[0], 4 * trt.volume(input_desc[0].dims), stream
        copy = ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2
        assert copy(*map(ctypes.c_void_p, arguments)) == 0


class DeviceCopyCreator(CreatorV3):
    name, kind = "DeviceCopy", DeviceCopy


def test_a_check_runs_the_references_plugins_on_the_gpu(gpu, write_model):
    torch.zeros(1, device=gpu)  # The plugin needs a current context.
    trt.get_plugin_registry().register_creator(DeviceCopyCreator())
    text = "(float[4,8] x) => (y) { t = Tanh(x) c = DeviceCopy<width = 0>(t) y = Exp(c) }"
    engine = quenchrt.build(write_model(text), "fp32", device=gpu, tolerance=1e-5)
    x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    np.testing.assert_allclose(engine(x), np.exp(np.tanh(x)), 1e-5)
