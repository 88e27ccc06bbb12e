"""What the Python module and trtexec share, and how Python's objects sit over the C++ ones."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tensorrt_script import ROWS, Script, addresses, bind, run

import quenchrt
from quenchrt import _native
from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")


def build_in_python(dense, fp16, obey, capfd):
    script = Script(dense.path)
    script.network[0].precision = trt.float16
    script.add_profile(x=ROWS)
    if fp16:
        script.config.set_flag(trt.BuilderFlag.FP16)
    if obey:
        script.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    plan = script.plan()
    return plan and bytes(plan), "\n".join(text for _, text in script.logger.entries)


def build_in_trtexec(dense, fp16, obey, capfd):
    plan = dense.path.with_suffix(".plan")
    flags = [f"--onnx={dense.path}", f"--saveEngine={plan}", "--shapes=x:8x32", "--skipInference"]
    flags += ["--noTF32", "--layerPrecisions=product:fp16", *["--fp16"] * fp16]
    flags += [f"--precisionConstraints={'obey' if obey else 'prefer'}"]
    status = _native.run_trtexec([flag.encode() for flag in flags])
    return plan.read_bytes() if status == 0 else None, capfd.readouterr().err


@pytest.mark.parametrize("build", [build_in_python, build_in_trtexec])
@pytest.mark.parametrize(
    ("fp16", "obey", "precision"),
    [(True, True, "fp16"), (False, False, "fp32"), (False, True, None)],
)
def test_a_layers_type_needs_its_flag(dense, capfd, build, fp16, obey, precision):
    plan, log = build(dense, fp16, obey, capfd)
    assert ('layer "product" is constrained to DataType.HALF' in log) != fp16
    if precision is None:
        assert plan is None
    else:
        steps = quenchrt.load(plan).profile({"x": dense.input(8)})
        assert [step["precision"] for step in steps if step["kind"] == "matmul"] == [precision]


def test_falling_back_to_the_cpu_is_a_warning_unless_it_is_asked_for(dense, monkeypatch):
    script = Script(dense.path)
    script.engine(x=ROWS)
    assert not script.logger.take(trt.Logger.WARNING)
    monkeypatch.delenv("QUENCH_DEVICE")
    script.config.builder_optimization_level = 0
    has_no_gpu = quenchrt.load(bytes(script.plan())).device == "cpu"
    assert ("must be of host memory" in script.logger.take(trt.Logger.WARNING)) == has_no_gpu


def test_names_need_not_be_utf8(write_model):
    path = write_model("(float[n] xZZ) => (float[n] yZZ) { yZZ = Neg(xZZ) }")
    path.write_bytes(path.read_bytes().replace(b"ZZ", b"\xff\xfe"))
    x, y = r"x\xff\xfe", r"y\xff\xfe"
    built = Script(path).engine(**{x: [(1,), (2,), (4,)]})
    loaded = trt.Runtime(trt.Logger()).deserialize_cuda_engine(quenchrt.build(path).serialize())
    for engine in built, loaded:
        outputs = run(engine.create_execution_context(), **{x: [1, 2]})
        np.testing.assert_array_equal(outputs[y], [-1, -2])


def test_a_context_is_freed_although_its_callbacks_refer_to_it(dense):
    context = Script(dense.path).engine(x=ROWS).create_execution_context()
    allocator, profiler = trt.IOutputAllocator(), trt.Profiler()
    allocator.context = profiler.context = context
    context.profiler = profiler
    assert context.set_output_allocator("y", allocator)
    assert (context.get_output_allocator("y"), context.profiler) == (allocator, profiler)
    watched = weakref.ref(context)
    del context, allocator, profiler
    gc.collect()
    assert watched() is None


def test_threads_that_share_a_context_take_turns_with_its_allocator(dense):
    context = Script(dense.path).engine(x=ROWS).create_execution_context()
    tensors = bind(context, x=dense.input(64))

    class Asking(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, memory, size, alignment):
            return context.get_tensor_address(tensor_name)

    def serve(rows):
        for _ in range(200):
            assert context.set_output_allocator("y", Asking())
            assert context.set_input_shape("x", (rows, 32))
            assert context.execute_v2(addresses(tensors))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, (1, 8, 64)))


def test_an_error_carries_its_kind_and_node(write_model):
    path = write_model("(float[2,3] x, int64 axis) => (y) { t = Neg(x) y = CumSum(t, axis) }")
    with pytest.raises(quenchrt.Error) as caught:
        quenchrt.build(path)
    error = caught.value
    assert (error.kind, error.node, error.tensors) == ("needs_constant_input", 1, ("axis",))
    plain = quenchrt.Error("raised in Python")
    assert (plain.kind, plain.node, plain.tensors) == ("other", None, ())


def test_a_parser_error_tells_apart_nodes_of_one_name(write_model):
    nodes = "[twin] t = MatMul(x, x)  [twin] y = MatMul(t, z)"
    path = write_model(f"(float[2,2] x, float[3,2] z) => (y) {{ {nodes} }}")
    parser = Script().parser
    assert not parser.parse(path.read_bytes())
    assert parser.get_error(0).node() == 1
