"""Plugins that are written in Python, on the CPU, where their addresses are of host memory."""

import copy
import ctypes

import numpy as np
import pytest
from tensorrt_script import Script, bind, run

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
