"""`import tensorrt`: parsing, editing and building."""

import json
import re

import numpy as np
import onnx
import pytest
import torch
from tensorrt_script import ROWS, Script, run

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

NEGATION = "(float[2,3] x) => (float[2,3] y) { [flip] y = Neg(x) }"
X = np.arange(6, dtype="f4").reshape(2, 3)


def test_enums_and_dims_behave_as_scripts_expect():
    assert (str(trt.float32), int(trt.BuilderFlag.TF32)) == ("DataType.FLOAT", 6)
    assert trt.Logger.ERROR < trt.Logger.Severity.INFO
    assert (trt.nptype(trt.float16), trt.int64.itemsize) == (np.float16, 8)
    with pytest.raises(TypeError):
        trt.nptype(trt.bfloat16)

    dims = trt.Dims(torch.Size([2, 3, 4]))
    dims[0] = -1
    assert (dims, dims, str(dims)) == ((-1, 3, 4), [-1, 3, 4], "(-1, 3, 4)")
    assert type(dims[1:]) is tuple
    assert (dims[-1], trt.volume(dims), trt.volume(trt.Dims())) == (4, -12, 1)
    assert np.empty(trt.Dims2(2, 5)).shape == (2, trt.DimsHW(2, 5).w)
    with pytest.raises(ValueError, match="at most 8"):
        trt.Dims([1] * 9)


def test_the_logger_filters_and_stamps_its_lines(capsys):
    with trt.Logger() as logger:
        logger.log(trt.Logger.INFO, "unseen")
        logger.min_severity = trt.Logger.INFO
    trt.Builder(logger)
    stamp = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]"
    assert re.fullmatch(rf"{stamp} \[TRT\] \[I\] Quench .* is in use.*\n", capsys.readouterr().out)


def test_what_is_not_implemented_is_absent(write_model):
    script = Script(write_model(NEGATION))
    assert not hasattr(trt, "IDebugListener")
    assert not hasattr(script.network, "add_rnn_v2")
    with pytest.raises(AttributeError):
        script.config.algorithm_selector = object()


def test_external_weights_are_found_beside_the_path_or_in_the_working_folder(
    dense, tmp_path, monkeypatch
):
    onnx.save(onnx.load(dense.path), dense.path, save_as_external_data=True, location="weights")
    content, scripts = dense.path.read_bytes(), [Script() for _ in range(4)]
    assert not scripts[0].parser.parse(content)
    assert "weights" in scripts[0].parser.get_error(0).desc()
    assert scripts[1].parser.parse(content, path=str(dense.path))
    assert scripts[2].parser.parse_from_file(str(dense.path))
    monkeypatch.chdir(tmp_path)
    assert scripts[3].parser.parse(content)

    (tmp_path / "weights").write_bytes(b"")  # As the next export would.
    x = dense.input(3)
    for script in scripts[1:]:
        dense.check(x, run(script.engine(x=ROWS).create_execution_context(), x=x))


@pytest.mark.parametrize(
    ("nodes", "code", "words"),
    [
        ("[odd] y = acme.Twist(t)", "UNSUPPORTED_NODE", "acme.Twist is not supported"),
        ("[odd] y = MatMul(t, t)", "INVALID_NODE", "3 and 2"),
    ],
)
def test_a_parser_error_names_its_node(write_model, nodes, code, words):
    script = Script()
    path = write_model(f"(float[2,3] x) => (float[2,3] y) {{ t = Neg(x) {nodes} }}")
    assert script.parser.parse(path.read_bytes()) is False
    (error,) = map(script.parser.get_error, range(script.parser.num_errors))
    assert (error.node(), error.node_name(), error.code().name) == (1, "odd", code)
    assert str(error).startswith("In node 1 with name: odd and operator: ")
    assert words in script.logger.take()
    assert script.plan() is None
    assert "the network is empty" in script.logger.take()


def test_the_network_shows_its_layers_and_tensors(dense):
    network = Script(dense.path).network
    kinds = trt.LayerType
    assert [(layer.name, layer.type) for layer in network] == [
        ("product", kinds.MATRIX_MULTIPLY),
        ("clip", kinds.ACTIVATION),
        ("total", kinds.REDUCE),
    ]
    x, inner = network.get_input(0), network.get_layer(0).get_output(0)
    assert (x.name, x.shape, x.dtype, x.is_shape_tensor) == ("x", (-1, 32), trt.float32, False)
    assert (inner.name, inner.shape, inner.is_network_output) == ("p", (-1, 16), False)
    assert network.get_layer(0).get_input(0) is x
    assert network.get_output(2) is None


def test_outputs_can_be_replaced_renamed_and_retyped(write_model):
    script = Script(write_model("(float[2,3] x) => (float[2,3] y) { t = Abs(x)  y = Neg(t) }"))
    network = script.network
    x, t, y = network.get_input(0), network[0].get_output(0), network.get_output(0)
    network.unmark_output(y)
    copy = network.add_identity(y).get_output(0)
    network.mark_output(tensor=t)
    network.mark_output(copy)
    copy.name, x.name = "x", "y"  # Both names are in use in the model.
    x.dtype = copy.dtype = trt.float16
    network.name = "edited"

    engine = script.engine()
    assert (engine.name, list(engine)) == ("edited", ["y", "t", "x"])
    outputs = run(engine.create_execution_context(), y=-X)
    np.testing.assert_array_equal(outputs["t"], X, strict=True)
    np.testing.assert_array_equal(outputs["x"], -X.astype("f2"), strict=True)


def test_an_inputs_shape_can_be_changed(write_model):
    script = Script(write_model(NEGATION))
    script.network.get_input(0).shape = [-1, 3]
    assert script.network.get_output(0).shape == (-1, 3)
    context = script.engine(x=((1, 3), (2, 3), (4, 3))).create_execution_context()
    np.testing.assert_array_equal(run(context, x=X[:1])["y"], -X[:1])


def test_bindings_have_only_the_types_that_tensorrt_has(write_model):
    path = write_model("(double[2,3] x, int64[1] n) => (double[2,3] y, int64[1] n) { y = Neg(x) }")
    engine = Script(path).engine()
    assert list(engine) == ["x", "__n", "y", "n"]
    outputs = run(engine.create_execution_context(), x=X, __n=[2**40])
    np.testing.assert_array_equal(outputs["y"], -X, strict=True)
    assert outputs["n"] == [2**40]


def test_profiles_are_checked(dense):
    script = Script(dense.path)
    assert script.plan() is None
    assert re.search(r'"x" is dynamic, \(-1, 32\).*set_shape', script.logger.take())

    profile = script.add_profile(dropped=[(1,)] * 3)
    with pytest.raises(RuntimeError, match=r'"x".*min \(9, 32\), opt \(8, 32\)'):
        profile.set_shape("x", min=(9, 32), opt=(8, 32), max=(64, 32))
    assert profile.get_shape("x") == []
    profile.set_shape("x", *[(1, 31)] * 3)
    assert script.plan() is None
    assert 'axis 1 of input "x" is fixed at 32' in script.logger.take()

    profile.set_shape("x", *ROWS)
    assert script.plan().nbytes > 0
    assert 'names "dropped"' in script.logger.take(trt.Logger.WARNING)


@pytest.mark.parametrize("strongly_typed", [False, True])
def test_fp16_is_used_unless_the_network_is_strongly_typed(dense, strongly_typed):
    flags = strongly_typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    script = Script(dense.path, flags)
    script.config.set_flag(trt.BuilderFlag.FP16)
    x = dense.input(8)
    outputs = run(script.engine(x=ROWS).create_execution_context(), x=x)
    dense.check(x, outputs, 2e-2)
    exact = run(Script(dense.path).engine(x=ROWS).create_execution_context(), x=x)
    assert np.array_equal(outputs["y"], exact["y"]) == strongly_typed


def test_release_7_sets_its_options_on_the_builder(write_model):
    script = Script(write_model(NEGATION))
    with script.builder as builder:
        builder.max_batch_size, builder.max_workspace_size, builder.fp16_mode = 8, 1 << 20, True
        context = builder.build_cuda_engine(script.network).create_execution_context()
        np.testing.assert_array_equal(run(context, x=X)["y"], -X)
        builder.int8_mode = True
        assert builder.build_cuda_engine(script.network) is None
    assert "INT8 needs scales" in script.logger.take()


def test_a_foreign_timing_cache_is_a_warning_and_an_empty_cache():
    script = Script()
    cache = script.config.create_timing_cache(b"from NVIDIA's library")
    assert "empty timing cache" in script.logger.take(trt.Logger.WARNING)
    assert cache.serialize() == script.config.create_timing_cache(b"").serialize()


def test_the_timing_cache_spares_the_tuning(dense, gpu, monkeypatch):
    def build(content, strict):
        script = Script(dense.path)
        cache = script.config.create_timing_cache(content)
        assert script.config.set_timing_cache(cache, ignore_mismatch=False)
        if strict:
            script.config.set_flag(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
        script.add_profile(x=ROWS)
        return cache.serialize() if script.plan() else None

    assert build(b"", strict=True) is None
    learned = build(b"", strict=False)
    monkeypatch.setenv("QUENCH_CACHE", "")
    assert build(learned, strict=True) == learned


class Monitor(trt.IProgressMonitor):
    def __init__(self, steps_allowed):
        trt.IProgressMonitor.__init__(self)
        self.steps_left = steps_allowed
        self.open = {}

    def phase_start(self, phase_name, parent_phase, num_steps):
        assert parent_phase is None or parent_phase in self.open
        self.open[phase_name] = num_steps

    def step_complete(self, phase_name, step):
        assert step < self.open[phase_name]
        self.steps_left -= 1
        return self.steps_left > 0

    def phase_finish(self, phase_name):
        del self.open[phase_name]


@pytest.mark.parametrize("steps_allowed", [2, 10_000])
def test_a_progress_monitor_follows_the_build_and_may_cancel_it(write_model, steps_allowed):
    script = Script(write_model(NEGATION))
    script.config.progress_monitor = monitor = Monitor(steps_allowed)
    built = script.plan() is not None
    assert monitor.steps_left < steps_allowed
    assert not monitor.open
    assert built == (steps_allowed > 2) != ("cancelled" in script.logger.take())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ftrt" + bytes(60), "NVIDIA's TensorRT. Delete it, and build again from the ONNX model"),
        (b"", "empty"),
    ],
)
def test_a_foreign_plan_gives_none(content, message):
    logger = Script().logger
    assert trt.Runtime(logger).deserialize_cuda_engine(content) is None
    assert message in logger.take()


def test_the_inspector_shows_the_fused_layers(dense):
    script = Script(dense.path)
    script.config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    script.network[0].name = "renamed"
    engine = script.engine(x=ROWS)
    inspector, formats = engine.create_engine_inspector(), trt.LayerInformationFormat
    information = json.loads(inspector.get_engine_information(formats.JSON))
    assert information["Bindings"] == ["x", "y", "sums"]
    assert len(information["Layers"]) == engine.num_layers
    first = json.loads(inspector.get_layer_information(0, formats.JSON))
    assert first["Name"].startswith("renamed + clip")
    assert [tensor["Name"] for tensor in first["Inputs"]] == ["x"]
    assert inspector.get_layer_information(0, formats.ONELINE).startswith("Name: renamed")
