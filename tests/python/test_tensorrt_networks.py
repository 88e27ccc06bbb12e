"""Networks as they are edited, the releases' differences, and the calls around a build."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from tensorrt_layers import Layers, out, randn
from tensorrt_script import ROWS, Journal, Script, run

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

Op = trt.ElementWiseOperation
RELU = trt.ActivationType.RELU


def test_shapes_and_types_follow_every_setter():
    net = Layers()
    x = net.add_input("x", trt.float32, (-1, 3, 8, 8))
    pool = net.add_pooling_nd(x, trt.PoolingType.MAX, (2, 2))
    flat = net.add_shuffle(out(pool))
    y = out(net.add_activation(out(flat, reshape_dims=(0, -1)), RELU))
    assert (y.shape, y.name) == ((-1, 48), "(Unnamed Layer* 2) [Activation]_output")
    pool.stride_nd = 1, 1
    assert y.shape == (-1, 147)
    x.shape, x.dtype = (2, 1, 3, 3), trt.float16
    assert (y.shape, y.dtype) == ((2, 4), trt.float16)
    flat.set_input(1, net.constant([4, 2]))
    assert (y.shape, flat.num_inputs) == ((4, 2), 2)
    flat.reshape_dims = (8,)
    assert (y.shape, flat.num_inputs) == ((8,), 1)


def test_a_withdrawn_setting_says_nothing_of_the_sizes():
    net = Layers()
    x = net.add_input("x", trt.float32, (-1, 3))
    other = net.constant(randn(5, 3))
    joined = net.add_concatenation([x, other])
    assert out(joined, axis=1).shape[1] == 6  # Which needs 5 rows.
    assert out(joined, axis=0).shape == (-1, 3)
    assert out(net.add_elementwise(x, net.constant(randn(1, 3)), Op.SUM)).shape == (-1, 3)


def test_getters_give_the_defaults():
    net = Layers()
    x, w = net.input(randn(1, 3, 8, 8)), randn(2, 3, 3, 3).numpy()
    conv = net.add_convolution(x, 2, trt.DimsHW(3, 3), w)
    assert (conv.stride, conv.padding_nd, conv.num_groups, conv.bias.size) == ((1, 1), (0, 0), 1, 0)
    np.testing.assert_array_equal(conv.kernel, w.ravel())
    assert (net.add_softmax(x).axes, net.add_concatenation([x]).axis) == (2, 1)
    assert list(net.add_shuffle(x).first_transpose) == list(range(8))
    activation = net.add_activation(x, RELU)
    assert (activation.type, net.network[-1].type) == (RELU, trt.LayerType.ACTIVATION)
    assert net.network[-1] == activation


def test_a_long_chain_is_asked_about_at_every_layer():
    """In quadratic time or by recursion, this would not end."""
    net = Layers()
    y = x = net.add_input("x", trt.float32, (-1, 2, 3))
    for _ in range(10_000):
        layer = net.add_shuffle(y)
        assert len(out(layer).shape) == 3
        y = out(layer, first_transpose=(0, 2, 1))
    x.shape = 4, 5, 6
    assert y.shape == (4, 5, 6)


def test_weights_are_read_by_the_build_and_then_owned():
    net = Layers()
    borrowed = np.zeros(2000, "f4")
    by_pointer = net.add_constant((2000,), trt.Weights(trt.float32, borrowed.ctypes.data, 2000))
    temporary = net.add_constant((2000,), np.arange(2000, dtype="f4"))
    total = out(net.add_elementwise(out(by_pointer), out(temporary), Op.SUM))
    y = out(net.add_elementwise(total, net.input(torch.ones(1)), Op.PROD))
    net.mark_output(y)
    del temporary
    gc.collect()
    borrowed[:] = 1
    engine = net.builder.build_engine(net.network, net.config)
    borrowed[:] = np.nan
    context = (
        trt.Runtime(net.logger)
        .deserialize_cuda_engine(engine.serialize())
        .create_execution_context()
    )
    np.testing.assert_array_equal(run(context, **net.feeds)[y.name], np.arange(1, 2001))


def cycle(net, x):
    layer = net.add_activation(x, RELU)
    layer.set_input(0, out(layer))
    return layer


def endless(net, x):
    loop = net.add_loop()
    return loop.add_loop_output(out(loop.add_iterator(x)), trt.LoopOutput.CONCATENATE)


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (
            lambda net, x: net.add_convolution_nd(x, 2, (1, 1), np.ones(5, "f4")),
            "has 5 values, but needs 6",
        ),
        (
            lambda net, x: net.add_convolution_nd(x, 2, (1, 1), trt.Weights(trt.float32, 0, 6)),
            "are null",
        ),
        (lambda net, x: net.add_pooling_nd(x, trt.PoolingType.MAX, (0, 2)), "cannot be (0, 2)"),
        (lambda net, x: net.add_elementwise(x, net.constant([1.0]), Op.SUM), "4 and 1 axes"),
        (lambda net, x: net.add_elementwise(x, net.constant(randn(1, 2, 1, 1)), Op.SUM), "3 and 2"),
        (lambda net, x: net.add_slice(x, (0, -1, 0, 0), (1,) * 4, (1,) * 4), "leaves the input"),
        (lambda net, x: net.add_reduce(x, trt.ReduceOperation.SUM, 1 << 4, True), "no axis 4"),
        (lambda net, x: net.add_topk(x, trt.TopKOperation.MAX, 1, 3), "one bit"),
        (lambda net, x: net.add_resize(x), "a shape or scales"),
        (cycle, "cycle"),
        (endless, "add_trip_limit"),
    ],
)
def test_a_bad_layer_fails_the_build(add, words):
    net = Layers()
    layer = add(net, net.input(randn(1, 3, 4, 4)))
    layer.name = "odd"
    net.mark_output(out(net.add_identity(out(layer))))
    assert not net.builder.is_network_supported(net.network, net.config)
    net.logger.take()
    assert net.plan() is None
    message = net.logger.take()
    assert words in message
    assert '"odd"' in message or add in (cycle, endless)


def test_a_bad_layer_has_no_shape_and_is_harmless_if_unused():
    net = Layers()
    x = net.input(randn(2, 3))
    bad = net.add_shuffle(x)
    after = out(net.add_identity(out(bad, reshape_dims=(4,), name="odd")))
    assert after.shape.__len__() == -1
    assert '"odd"' in net.logger.take()
    assert out(cycle(net, x)).shape.__len__() == -1
    assert "depends on itself" in net.logger.take()
    assert net.add_input("x0", trt.float32, (1,)) is None
    bad.set_input(2, x)
    assert "cannot have an input 2" in net.logger.take()
    net.expect(out(net.add_activation(x, RELU)), randn(2, 3).relu())
    net.check()


@pytest.mark.parametrize("opset", [9, 18])
def test_layers_go_before_and_after_a_parsed_model(write_model, opset):
    path = write_model(
        "(float[n,3,2,2] x) => (float[n,3,2,2] y) { [first] t = Abs(x)  y = Neg(t) }"
    )
    model = onnx.load(path)
    model.opset_import[0].version = opset
    onnx.save(model, path)
    net, x = Layers(path=path), randn(2, 2, 2, 3)
    old_input, y = net.get_input(0), net.get_output(0)
    assert old_input.get_dimension_name(0) == "n"
    assert net.parser.get_layer_output_tensor("first", 0) is net.get_layer(0).get_output(0)

    channels_first = out(net.add_shuffle(net.input(x, dynamic=[0])), first_transpose=(0, 3, 1, 2))
    net.get_layer(0).set_input(0, channels_first)
    net.remove_tensor(old_input)
    net.unmark_output(y)
    larger = out(net.add_resize(out(net.add_softmax(y))), scales=[1, 1, 1.5, 0.5])
    expected = F.interpolate((-x.permute(0, 3, 1, 2).abs()).softmax(1), (3, 1))
    net.expect(larger, expected, shape=(-1, 3, 3, 1))
    assert net.check().num_io_tensors == 2


def test_a_parsed_layer_survives_a_cast_to_its_class(dense):
    network = Script(dense.path).network
    layer = network[1]
    layer.__class__ = trt.IActivationLayer
    layer.metadata = "note"
    assert (layer.type, network[1].metadata) == (trt.LayerType.ACTIVATION, "note")
    assert not hasattr(layer, "alpha")
    assert "alpha" not in dir(layer)


def test_a_precision_holds_for_all_the_nodes_of_a_layer(device):
    net = Layers(device)
    net.config.set_flag(trt.BuilderFlag.FP16)
    x, w = 1 + randn(4, 64, 1, 1) * 1e-4, randn(8, 64)
    w -= w.mean(1, True)  # What is left of x is below half's precision.
    layer = net.add_fully_connected(net.input(x), 8, (w * 1e4).numpy())
    layer.precision = trt.float32
    layer.set_output_type(0, trt.float32)
    net.expect(out(layer), F.linear(x.flatten(1), w * 1e4)[..., None, None])
    net.check(tolerance=0.1)


def test_layers_fuse_as_their_onnx_does(write_model, device):
    x, w, dense = randn(2, 8, 6, 6), randn(8, 8, 3, 3) / 8, randn(5, 8)
    scale, shift = randn(2, 8)
    weights = {"w": w, "dense": dense, "scale": scale, "shift": shift}
    weights |= {"mean": torch.zeros(8), "variance": torch.ones(8)}
    path = write_model(
        """(float[2,8,6,6] x) => (float[2,5] y) {
            a = Conv<pads = [1,1,1,1]>(x, w)
            b = BatchNormalization<epsilon = 0.0>(a, scale, shift, mean, variance)
            c = Add(b, x)  d = Relu(c)  e = AveragePool<kernel_shape = [6,6]>(d)
            f = Flatten(e)  y = Gemm<transB = 1>(f, dense)
        }""",
        **{name: value.numpy() for name, value in weights.items()},
    )
    net = Layers(device)
    tensor = net.input(x)
    y = out(net.add_convolution_nd(tensor, 8, (3, 3), w.numpy()), padding_nd=(1, 1))
    y = out(net.add_scale(y, trt.ScaleMode.CHANNEL, shift.numpy(), scale.numpy(), np.ones(8, "f4")))
    y = out(net.add_activation(out(net.add_elementwise(y, tensor, Op.SUM)), RELU))
    y = out(net.add_pooling_nd(y, trt.PoolingType.AVERAGE, (6, 6)))
    block = F.conv2d(x, w, padding=1) * scale[:, None, None] + shift[:, None, None] + x
    expected = F.linear(block.relu().mean((2, 3)), dense)
    net.expect(out(net.add_fully_connected(y, 5, dense.numpy())), expected[..., None, None])
    assert net.check().num_layers == Layers(device, path).engine().num_layers


def test_an_added_input_that_gives_a_shape_is_a_shape_tensor():
    net = Layers()
    x, shape = net.add_input("x", trt.float32, (12,)), net.add_input("shape", trt.int32, (2,))
    layer = net.add_shuffle(x)
    layer.set_input(1, shape)
    net.mark_output(out(layer))
    assert (out(layer).shape, shape.is_shape_tensor, x.is_shape_tensor) == ((-1, -1), True, False)
    assert net.engine().is_shape_inference_io("shape")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("declaration", "nodes", "small", "expected"),
    [
        ("float[2]", "y = Resize(x, , s)", [1.0, 2.0], [0, 0, 1, 1, 2, 2, 3, 3]),
        ("int64[1,2]", "flat = Squeeze(s)  y = Reshape(x, flat)", [[4, 1]], [0, 1, 2, 3]),
        ("int64[2]", "at = NonZero(s)  y = Gather(x, at)", [0, 5], [2, 3]),
    ],
)
def test_a_small_input_may_be_in_either_memory(
    write_model, gpu, place, declaration, nodes, small, expected
):
    script = Script(write_model(f"(float[2,2] x, {declaration} s) => (float[] y) {{ {nodes} }}"))
    context = script.engine().create_execution_context()
    tensors = (
        torch.arange(4.0, device=gpu),
        torch.tensor(small, device=place),
        torch.zeros(8, device=gpu),
    )
    assert context.execute_v2([each.data_ptr() for each in tensors]), script.logger.take()
    assert tensors[2][: len(expected)].tolist() == expected


# Other releases


def as_release(release, script):
    """The release is chosen on import, so this takes a new process."""
    preamble = """
        import numpy as np
        from quenchrt import tensorrt as trt
        builder = trt.Builder(trt.Logger())
        network, config = builder.create_network(), builder.create_builder_config()
        random = np.random.default_rng(0)
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(preamble) + textwrap.dedent(script)],
        env={**os.environ, "QUENCH_TENSORRT_API": release},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_release_8_has_an_implicit_batch():
    log = as_release(
        "8",
        """
        def out(layer, **settings):
            for name, value in settings.items():
                setattr(layer, name, value)
            return layer.get_output(0)

        def constant(array):
            return out(network.add_constant(array.shape, array))

        w, k, extra = (random.standard_normal(n, "f4") for n in [(4, 3), (5, 96), (1, 2, 2)])
        x = network.add_input("x", trt.float32, (3, 2, 2))
        rows = network.add_input("rows", trt.int32, (2,))
        assert network.has_implicit_batch_dimension and network.add_shape(x) is None
        y = out(network.add_convolution(x, 4, (1, 1), w))
        y = out(network.add_concatenation([y, constant(extra), constant(extra)]))
        y = out(network.add_resize(out(network.add_softmax(y))), scales=[1, 2, 2])
        dense = out(network.add_fully_connected(y, 5, k))
        flat = out(network.add_shuffle(y), reshape_dims=(0, -1), second_transpose=(1, 0))
        part = out(network.add_slice(flat, (1, 0), (3, 6), (2, 1)))
        picked = out(network.add_gather(part, rows, 1))
        total = out(network.add_reduce(picked, trt.ReduceOperation.SUM, 1, False))
        assert (dense.shape, picked.shape, total.shape) == ((5, 1, 1), (3, 2), (2,))
        network.mark_output(dense)
        network.mark_output(total)
        builder.max_batch_size = 4
        plan = builder.build_serialized_network(network, config)
        engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan)
        assert engine.has_implicit_batch_dimension and engine.max_batch_size == 4
        context = engine.create_execution_context()
        assert (engine.get_binding_shape(0), context.get_binding_shape(3)) == ((3, 2, 2), (2,))

        for batch in 3, 1:
            x = random.standard_normal((batch, 3, 2, 2), "f4")
            rows = random.integers(0, 6, (batch, 2), "i4")
            dense, total = np.zeros((4, 5), "f4"), np.zeros((4, 2), "f4")
            bindings = [each.ctypes.data for each in (x, rows, dense, total)]
            assert context.execute(batch, bindings)
            extras = np.broadcast_to(extra, (batch, 2, 2, 2))
            y = np.exp(np.concatenate([np.einsum("oc,nchw->nohw", w, x), extras], 1))
            y = (y / y.sum(1, keepdims=True)).repeat(2, 2).repeat(2, 3).reshape(batch, 6, 16)
            np.testing.assert_allclose(dense[:batch], y.reshape(batch, -1) @ k.T, 1e-4, 1e-4)
            sums = np.take_along_axis(y[..., 1:7:2].sum(2), rows, 1)
            np.testing.assert_allclose(total[:batch], sums, 1e-4)
            assert not dense[batch:].any()
        assert not context.execute(5, bindings)

        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
        assert out(network.add_shape(network.add_input("x", trt.float32, (-1,)))).dtype == trt.int32
        """,
    )
    assert "EXPLICIT_BATCH" in log
    assert "the engine takes 1 to 4" in log


def test_release_11_types_strongly_and_hides_what_it_removed():
    as_release(
        "11",
        """
        assert trt.__version__.startswith("11.1.")
        assert network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        layer = network.add_cast(network.add_input("x", trt.float32, (2,)), trt.float16)
        for owner, name in [
            (trt.BuilderFlag, "FP16"),
            (trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH"),
            (trt, "IInt8EntropyCalibrator2"),
            (builder, "platform_has_fast_fp16"),
            (config, "int8_calibrator"),
            (layer, "precision"),
            (layer.get_output(0), "dynamic_range"),
        ]:
            assert not hasattr(owner, name), name
        network.mark_output(layer.get_output(0))
        plan = builder.build_serialized_network(network, config)
        engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan)
        x, y = np.array([1, 0.1], "f4"), np.zeros(2, "f2")
        assert engine.create_execution_context().execute_v2([x.ctypes.data, y.ctypes.data])
        assert (y == x.astype("f2")).all()
        """,
    )


# Around a build


def test_a_model_is_parsed_in_steps_with_other_weights(write_model):
    path = write_model("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.ones(2, "f4"))
    script, other = Script(), (ctypes.c_float * 2)(3, 4)
    assert script.parser.load_model_proto(path.read_bytes())
    assert not script.parser.load_initializer("w", ctypes.addressof(other), 4)
    assert "8 bytes" in script.logger.take()
    assert script.parser.load_initializer("w", ctypes.addressof(other), 8)
    assert script.parser.parse_model_proto()
    assert run(script.engine().create_execution_context(), x=[2, 2])["y"].tolist() == [6, 8]


def test_the_parser_says_what_it_supports(write_model):
    parser = Script().parser
    assert (parser.supports_operator("Conv"), parser.supports_operator("Twist")) == (True, False)
    nodes = "a = Neg(x)  b = Abs(a)  c = acme.Twist(b)  y = Neg(c)"
    assert not parser.supports_model_v2(
        write_model(f"(float[2] x) => (float[2] y) {{ {nodes} }}").read_bytes()
    )
    assert [parser.get_subgraph_nodes(i) for i in range(parser.num_subgraphs)] == [[0, 1], [3]]
    assert parser.supports_model_v2(
        write_model("(float[2] x) => (float[2] y) { y = Neg(x) }").read_bytes()
    )
    assert (parser.num_subgraphs, parser.is_subgraph_supported(0)) == (1, True)


def test_a_plan_goes_to_a_stream_and_its_engine_takes_configs(dense):
    class Writer(trt.IStreamWriter):
        def write(self, data):
            self.plan = data
            return len(data)

    script, writer = Script(dense.path), Writer()
    script.add_profile(x=ROWS)
    assert script.builder.is_network_supported(script.network, script.config)
    assert script.builder.build_serialized_network_to_stream(script.network, script.config, writer)
    runtime = trt.Runtime(script.logger)
    engine = runtime.deserialize_cuda_engine(writer.plan)
    assert engine.get_engine_stat(trt.EngineStat.TOTAL_WEIGHTS_SIZE) >= 32 * 16 * 4
    saving = engine.create_serialization_config()
    engine = runtime.deserialize_cuda_engine(engine.serialize_with_config(saving))
    saving.set_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    assert engine.serialize_with_config(saving) is None
    running, x = engine.create_runtime_config(), dense.input(3)
    context = engine.create_execution_context(running)
    assert context.get_runtime_config() is running
    dense.check(x, run(context, x=x))


def test_an_error_recorder_is_inherited_and_takes_errors_from_the_logger(dense):
    class Recorder(trt.IErrorRecorder):
        def __init__(self):
            self.errors = []

        def report_error(self, val, desc):
            self.errors.append(desc)
            return False

    script, logger = Script(dense.path), Journal()
    script.add_profile(x=ROWS)
    runtime = trt.Runtime(logger)
    recorder = runtime.error_recorder = Recorder()
    assert runtime.deserialize_cuda_engine(b"no plan") is None
    context = runtime.deserialize_cuda_engine(script.plan()).create_execution_context()
    assert not context.set_input_shape("x", (99, 32))
    assert (len(recorder.errors), logger.take()) == (2, "")
    context.error_recorder = None
    assert not context.set_input_shape("x", (99, 32))
    assert "profile allows" in logger.take()
    assert context.engine.error_recorder is recorder
