"""`import tensorrt`: engines and execution contexts."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from tensorrt_script import ROWS, Script, addresses, bind, run, to_numpy

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")


@pytest.fixture
def script(dense, auto_device):
    return Script(dense.path)


@pytest.fixture
def context(script):
    return script.engine(x=ROWS).create_execution_context()


def test_the_engine_has_the_profiles_shapes_and_the_context_the_real_ones(context):
    engine = context.engine
    assert [engine.get_tensor_mode(name).name for name in engine] == ["INPUT", "OUTPUT", "OUTPUT"]
    assert engine.get_tensor_profile_shape("x", 0) == list(ROWS)
    assert engine.get_tensor_shape("y") == context.get_tensor_shape("y") == (-1, 16)
    assert (context.infer_shapes(), context.all_binding_shapes_specified) == (["x"], False)
    assert context.set_input_shape("x", [5, 32])
    assert (context.infer_shapes(), context.all_binding_shapes_specified) == ([], True)
    assert (context.get_tensor_shape("y"), context.get_tensor_strides("y")) == ((5, 16), (16, 1))
    assert context.get_max_output_size("y") == 5 * 16 * 4


def test_what_has_no_profile_shapes_gives_three_invalid_ones(context):
    for name, profile in ("y", 0), ("absent", 0), ("x", 1):
        shapes = context.engine.get_tensor_profile_shape(name, profile)
        assert [shape.__len__() for shape in shapes] == [-1] * 3


def test_shapes_and_addresses_may_change_on_every_call(dense, context, device):
    gc.collect()  # The runtime is gone by now.
    for rows in 8, 1, 64, 7:
        x = dense.input(rows)
        dense.check(x, run(context, device, x=x))


def test_an_output_may_overwrite_an_input(dense, context, device):
    x = dense.input(64)
    tensors = bind(context, device, x=x)
    tensors["y"] = tensors["x"].view(-1)[: 64 * 16].view(64, 16)
    assert context.execute_v2(addresses(tensors)) is True
    dense.check(x, to_numpy(tensors))


def test_mistakes_are_logged_and_give_false(script, context):
    def expect(result, *words):
        message = script.logger.take()
        assert result is False
        assert all(word in message for word in words), message

    expect(context.execute_async_v3(0), '"x" is dynamic', "set_input_shape")
    expect(context.set_input_shape("x", (65, 32)), '"x"', "(65, 32)", "(1, 32) to (64, 32)")
    expect(context.set_input_shape("y", (1, 16)), '"y" is an output')
    expect(context.set_tensor_address("z", 256), "'z'", "['x', 'y', 'sums']")
    assert context.set_input_shape("x", (2, 32))
    expect(context.execute_async_v3(0), 'input "x" is null', "set_tensor_address")
    expect(context.execute_v2([256, 512]), "2 bindings are given for 3")
    with pytest.raises(RuntimeError, match="no optimization profile 1"):
        context.set_optimization_profile_async(1, 0)
    with pytest.raises(ValueError):
        len(context.engine.get_tensor_shape("z"))


def test_inputs_that_disagree_name_the_node(write_model):
    script = Script(
        write_model("(float[2,a] p, float[b,2] q) => (float[2,2] y) { [join] y = MatMul(p, q) }")
    )
    engine = script.engine(p=[(2, 1), (2, 4), (2, 8)], q=[(1, 2), (4, 2), (8, 2)])
    context = engine.create_execution_context()
    assert context.set_input_shape("p", (2, 3)) and context.set_input_shape("q", (5, 2))
    assert context.execute_v2([256, 512, 768]) is False
    assert 'p=[2,3], q=[5,2]: at MatMul "join"' in script.logger.take()


def test_each_profile_is_enforced_and_has_its_own_bindings(dense, script):
    script.add_profile(x=[(1, 32)] * 3)
    engine = script.engine(x=[(2, 32), (4, 32), (8, 32)])
    context = engine.create_execution_context()
    assert engine.num_optimization_profiles == 2
    assert not context.set_input_shape("x", (4, 32))

    context.active_optimization_profile = 1
    index = engine.get_binding_index("x [profile 1]")
    assert (index, engine.get_profile_shape(1, index)[2]) == (3, (8, 32))
    assert context.set_binding_shape(index, (4, 32))
    assert context.get_binding_shape(index + 1) == (4, 16)
    x = dense.input(4)
    tensors = bind(context, x=x)
    assert context.execute_async_v2(bindings=[0, 0, 0, *addresses(tensors)], stream_handle=0)
    dense.check(x, to_numpy(tensors))


def test_release_8_names_its_bindings(dense, context):
    engine = context.engine
    assert (engine["y"], engine[2], engine.get_binding_index("z")) == (1, "sums", -1)
    assert [engine.binding_is_input(name) for name in engine] == [True, False, False]
    assert (engine.get_binding_shape(1), engine.get_binding_dtype("y")) == ((-1, 16), trt.float32)
    with pytest.raises(AttributeError, match="QUENCH_TENSORRT_API=8"):
        _ = engine.num_bindings

    x = dense.input(2)
    tensors = bind(context, x=x)
    first, second, third = addresses(tensors)
    assert context.execute(1, [ctypes.c_void_p(first), np.uint64(second), third])
    dense.check(x, to_numpy(tensors))


class Allocator(trt.IOutputAllocator):
    def __init__(self, device):
        trt.IOutputAllocator.__init__(self)
        self.device, self.memory, self.shapes = device, {}, {}

    def reallocate_output(self, tensor_name, memory, size, alignment):
        assert size > 0
        self.memory[tensor_name] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self.memory[tensor_name].data_ptr()

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = tuple(shape)

    def array(self, name, dtype):
        shape = self.shapes[name]
        return np.frombuffer(self.memory[name].cpu().numpy(), dtype, trt.volume(shape)).reshape(
            shape
        )


def test_an_allocator_may_give_an_output_its_memory(dense, script, context, device):
    allocator = Allocator(device)
    assert context.set_output_allocator("y", allocator)
    for rows in 3, 9:
        x = dense.input(rows)
        outputs = run(context, device, x=x)
        dense.check(x, outputs | {"y": allocator.array("y", "f4")})

    allocator.reallocate_output = lambda *request: None
    assert context.execute_async_v3(0) is False
    assert '"y" gave no memory for 576 bytes' in script.logger.take()


def test_an_output_whose_shape_depends_on_data(write_model, device):
    script = Script(write_model("(float[2,3] x) => (int64[2,k] y) { y = NonZero(x) }"))
    context = script.engine().create_execution_context()
    assert context.get_tensor_shape("y") == (2, -1)
    assert context.get_max_output_size("y") == 2 * 6 * 8
    allocator = Allocator(device)
    assert context.set_output_allocator("y", allocator)
    for x in np.eye(2, 3), np.zeros((2, 3)), np.ones((2, 3)):
        tensor = torch.tensor(x, dtype=torch.float32, device=device)
        assert context.execute_v2([tensor.data_ptr(), 0]), script.logger.take()
        np.testing.assert_array_equal(allocator.array("y", "i8"), np.nonzero(x))


def test_a_shape_input_lies_in_host_memory(write_model, device):
    graph = "(float[12] x, int64[2] shape) => (float[a,b] y) { y = Reshape(x, shape) }"
    script = Script(write_model(graph))
    assert script.network.get_input(1).is_shape_tensor
    script.add_profile().set_shape_input("shape", (1, 1), (3, 4), (12, 12))
    context = script.engine().create_execution_context()
    assert context.engine.is_shape_inference_io("shape")
    assert context.infer_shapes() == ["shape"]
    x, y, shape = (
        torch.arange(12.0, device=device),
        torch.zeros(12, device=device),
        np.zeros(2, "i8"),
    )
    context.set_tensor_address("shape", shape.ctypes.data)
    for shape[:] in (3, 4), (6, 2):
        assert context.get_tensor_shape("y") == tuple(shape)
        assert context.execute_v2([x.data_ptr(), shape.ctypes.data, y.zero_().data_ptr()])
        assert torch.equal(x, y)
    shape[:] = 5, 5
    assert context.execute_async_v3(0) is False
    assert "number of elements" in script.logger.take()


def test_a_profiler_hears_of_each_layer(dense, context, device):
    class Times(trt.IProfiler):
        def report_layer_time(self, layer_name, ms):
            times[layer_name] = ms

    times = {}
    context.profiler = Times()
    x = dense.input(8)
    dense.check(x, run(context, device, x=x))
    assert len(times) == context.engine.num_layers
    assert any("product" in name and ms > 0 for name, ms in times.items())


def test_a_context_works_in_the_memory_that_it_is_given(write_model, device):
    w = np.eye(32, dtype="f4")[::-1].copy()
    graph = "(float[n,32] x) => (float[n,32] y) { p = MatMul(x, w) q = Relu(p) y = MatMul(q, w) }"
    script = Script(write_model(graph, w=w))
    script.config.builder_optimization_level = 0
    engine = script.engine(x=ROWS)
    context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    for rows in 8, 64:
        context.set_input_shape("x", (rows, 32))
        size = context.update_device_memory_size_for_shapes()
        assert size <= engine.device_memory_size_v2
        memory = torch.zeros(size + 1024, dtype=torch.uint8, device=device)
        context.set_device_memory(memory.data_ptr(), size)
        x = np.full((rows, 32), 0.75, "f4")
        np.testing.assert_array_equal(run(context, device, x=x)["y"], x)
        assert memory[:size].any()
        assert not memory[size:].any()


def test_threads_with_a_context_and_a_stream_each(dense, context, device):
    start = threading.Barrier(4)

    def serve(batches):
        own = context.engine.create_execution_context()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            start.wait()
            for x in batches:
                dense.check(x, run(own, device, x=x))

    work = [
        [dense.input(1 + (7 * call + thread) % 64) for call in range(30)] for thread in range(4)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, work))


@pytest.mark.parametrize("step", ["build", "execute"])
def test_other_threads_run_meanwhile(dense, script, context, step):
    tensors = bind(context, x=dense.input(64))
    call = {"build": script.plan, "execute": lambda: context.execute_v2(addresses(tensors))}[step]
    ready, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(ready.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a call that releases the GIL lets the other go on.
    try:
        ready.set()
        assert any(call() and ran for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


# Only a GPU has streams.


def test_execute_v2_follows_the_default_streams_work_and_waits(dense, context, gpu):
    x = dense.input(8)
    source, tensors = torch.tensor(x, device=gpu), bind(context, gpu, x=np.zeros_like(x))
    assert context.execute_v2(addresses(tensors))
    torch.cuda._sleep(50_000_000)
    tensors["x"].copy_(source)
    assert context.execute_v2(addresses(tensors))
    assert torch.cuda.default_stream().query()
    dense.check(x, to_numpy(tensors))


def test_one_context_enqueues_on_any_stream(dense, context, gpu):
    calls = []
    for rows in range(1, 64, 6):
        x = dense.input(rows)
        source, tensors = torch.tensor(x, device=gpu), bind(context, gpu, x=np.zeros_like(x))
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000)
            tensors["x"].copy_(source)
            assert context.execute_async_v3(stream.cuda_stream)
        calls.append((x, source, tensors))
    torch.cuda.synchronize()
    for x, _, tensors in calls:
        dense.check(x, to_numpy(tensors))


@pytest.mark.parametrize("by_bindings", [False, True])
def test_inputs_may_be_overwritten_once_they_are_consumed(dense, context, gpu, by_bindings):
    x = dense.input(8)
    tensors = bind(context, gpu, x=x)
    stream, consumed = torch.cuda.Stream(), torch.cuda.Event()
    consumed.record()  # PyTorch makes an event at its first use.
    assert context.execute_v2(addresses(tensors))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
    if by_bindings:
        assert context.execute_async_v2(addresses(tensors), stream.cuda_stream, consumed.cuda_event)
    else:
        assert context.set_input_consumed_event(consumed.cuda_event)
        assert context.get_input_consumed_event() == consumed.cuda_event
        assert context.execute_async_v3(stream.cuda_stream)
    consumed.wait()
    tensors["x"].zero_()
    torch.cuda.synchronize()
    dense.check(x, to_numpy(tensors))


def test_runs_inside_the_callers_graph(dense, context, gpu):
    tensors = bind(context, gpu, x=dense.input(8))
    assert context.execute_async_v3(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    for rows in 3, 64:
        run(context, gpu, x=dense.input(rows))
        x = dense.input(8)
        tensors["x"].copy_(torch.from_numpy(x))
        graph.replay()
        dense.check(x, to_numpy(tensors))


def test_runs_in_a_cuda_context_of_the_callers_own(dense, script, gpu):
    """As pycuda makes one."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    def create(name, *arguments):
        call(name, ctypes.byref(handle := pointer()), *arguments)
        return handle

    x = dense.input(8)
    arrays = {"x": x, "y": np.zeros((8, 16), "f4"), "sums": np.zeros(8, "f4")}
    sizes = [ctypes.c_size_t(array.nbytes) for array in arrays.values()]
    own = create("cuCtxCreate_v2", 0, 0)
    try:
        stream = create("cuStreamCreate", 1)
        memory = [create("cuMemAlloc_v2", size) for size in sizes]
        context = script.engine(x=ROWS).create_execution_context()
        context.set_binding_shape(0, x.shape)
        call("cuMemcpyHtoDAsync_v2", memory[0], pointer(x.ctypes.data), sizes[0], stream)
        assert context.execute_async_v2(memory, stream), script.logger.take()
        call("cuStreamSynchronize", stream)
        for array, address, size in zip(arrays.values(), memory, sizes, strict=True):
            call("cuMemcpyDtoH_v2", pointer(array.ctypes.data), address, size)
        assert create("cuCtxGetCurrent").value == own.value
    finally:
        # Scripts do this while their engines still live.
        call("cuCtxDestroy_v2", own)
    dense.check(x, arrays)
