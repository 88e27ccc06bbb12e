"""torch and CuPy arrays, and their streams."""

import pytest
import torch

import quenchrt


def to_numpy(outputs):
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


@pytest.fixture
def gpu_engine(dense, gpu):
    return quenchrt.build(dense.path, "fp32", {"x": ((1, 32), (8, 32), (64, 32))}, gpu)


def test_torch_in_torch_out(dense, device):
    engine = quenchrt.build(dense.path, "fp32", device=device)
    x = dense.input(5)
    for place in {"cpu", device}:
        tensor = torch.tensor(x, device=place)
        shifted = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(5, 32)
        for form in tensor, tensor.T.contiguous().T, tensor.clone().requires_grad_(), shifted:
            outputs = engine.run({"x": form})
            assert outputs["y"].device == tensor.device
            dense.check(x, to_numpy(outputs))
        assert engine.run({"x": tensor[:0]})["y"].shape == (0, 16)
        assert all("ms" in step for step in engine.profile({"x": tensor}))


def test_kinds_do_not_mix(write_model):
    path = write_model("(float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")
    engine = quenchrt.build(path, device="cpu")
    tensor = torch.ones(2)
    for a, b in (tensor, tensor.numpy()), (tensor.numpy(), tensor):
        with pytest.raises(quenchrt.Error, match="unlike the first input"):
            engine.run({"a": a, "b": b})
    with pytest.raises(quenchrt.Error, match=r"is torch\.float16"):
        engine.run({"a": tensor, "b": tensor.half()})


def test_gpu_tensors_need_a_gpu_engine(dense, gpu):
    with pytest.raises(quenchrt.Error, match="the engine is on cpu"):
        quenchrt.build(dense.path, device="cpu").run({"x": torch.ones(1, 32, device=gpu)})


def test_runs_in_order_on_each_current_stream(dense, gpu_engine):
    results = []
    for call in range(20):
        x = dense.input(1 + call)
        source = torch.tensor(x, device="cuda")
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)
            results.append((x, source, gpu_engine.run({"x": source * 1})))
    torch.cuda.synchronize()
    for x, _, outputs in results:
        dense.check(x, to_numpy(outputs))


def test_runs_inside_the_callers_graph(dense, gpu_engine):
    tensor = torch.zeros(8, 32, device="cuda")
    gpu_engine.run({"x": tensor})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = gpu_engine.run({"x": tensor})
    for rows in 3, 64:
        gpu_engine.run({"x": torch.ones(rows, 32, device="cuda")})
        x = dense.input(8)
        tensor.copy_(torch.from_numpy(x))
        graph.replay()
        dense.check(x, to_numpy(outputs))


def test_cupy_in_cupy_out(dense, gpu_engine):
    cupy = pytest.importorskip("cupy")
    x = dense.input(5)
    with cupy.cuda.Stream(non_blocking=True):
        for order in "CF":
            outputs = gpu_engine.run({"x": cupy.array(x, order=order)})
            dense.check(x, {name: array.get() for name, array in outputs.items()})


def test_a_negated_view_keeps_its_sign(write_model, device):
    engine = quenchrt.build(write_model("(float[1] x) => (y) { y = Identity(x) }"), device=device)
    view = torch.tensor([1 + 2j], device=device).conj().imag
    assert view.is_neg()
    assert view.is_contiguous()
    assert engine.run({"x": view})["y"].item() == -2


def test_an_array_may_offer_only_dlpack(dense):
    x = dense.input(3)

    class Foreign:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

        def __dlpack_device__(self):
            return x.__dlpack_device__()

    engine = quenchrt.build(dense.path, "fp32", device="cpu")
    dense.check(x, engine.run({"x": Foreign()}))
    assert quenchrt.check(engine, [{"x": Foreign()}]).ok
