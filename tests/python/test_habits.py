"""Calling an engine, `out=`, pickling, other libraries' arrays, and models as objects."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch

import quenchrt


class Foreign:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.fixture
def engine(dense, device):
    return quenchrt.build(dense.path, "fp32", device=device)


@pytest.fixture
def subtract(write_model, device):
    path = write_model("(float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }")
    return quenchrt.build(path, device=device)


def test_a_call_takes_inputs_by_position_or_name(subtract):
    a, b = np.float32([5, 7]), np.float32([1, 2])
    for y in subtract(a, b), subtract(a, b=b), subtract(b=b, a=a):
        assert y.tolist() == [4, 5]
    with pytest.raises(quenchrt.Error, match="3 inputs are too many"):
        subtract(a, b, b)
    with pytest.raises(quenchrt.Error, match='"a" is given both'):
        subtract(a, a=a)
    with pytest.raises(quenchrt.Error, match='"b" is missing'):
        subtract(a)


def test_a_call_gives_several_outputs_as_a_tuple(dense, engine):
    x = dense.input(3)
    y, sums = engine(x)
    dense.check(x, {"y": y, "sums": sums})


def test_inputs_may_be_named_out_and_self(write_model):
    path = write_model("(float[1] out, float[1] self) => (float[1] y) { y = Sub(out, self) }")
    assert quenchrt.build(path, device="cpu")(self=np.float32([1]), out=np.float32([3])) == 2


def test_out_receives_the_outputs_that_it_names(dense, engine, device):
    x, y = dense.input(3), np.empty((3, 16), np.float32)
    outputs = engine.run({"x": x}, out={"y": y})
    assert outputs["y"] is y
    dense.check(x, outputs)

    out = torch.empty(3, 16, device=device), torch.empty(3, device=device)
    assert engine(torch.tensor(x, device=device), out=out)[1] is out[1]
    dense.check(x, {"y": out[0].cpu().numpy(), "sums": out[1].cpu().numpy()})


def test_out_may_be_an_input(subtract):
    a = np.float32([5, 7])
    assert subtract(a, np.float32([1, 2]), out=a).tolist() == [4, 5]


def test_out_must_have_the_size_that_data_gives(write_model, device):
    path = write_model("(float[3] x) => (int64[1,n] y) { y = NonZero(x) }")
    engine, y = quenchrt.build(path, device=device), np.zeros((1, 2), np.int64)
    assert engine(np.float32([1, 0, 1]), out=y).tolist() == [[0, 2]]
    with pytest.raises(quenchrt.Error, match=r"has the shape \[1, 3\]"):
        engine(np.float32([1, 1, 1]), out=y)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": np.empty(2, "f4")}, "The outputs are y"),
        ({"y": np.empty(3, "f4")}, r"has the shape \[2\], but the array for it has \[3\]"),
        ({"y": np.empty(2, "f8")}, "is float64, but the model gives float32"),
        ({"y": np.empty(4, "f4")[::2]}, "contiguous"),
        ({"y": np.frombuffer(bytes(8), "f4")}, "writable"),
        ({"y": [0.0, 0.0]}, "same kind"),
        ({"y": torch.empty(2)}, "same kind"),
        ([], "an array for each output"),
    ],
)
def test_refuses_a_wrong_out(subtract, out, message):
    with pytest.raises(quenchrt.Error, match=message):
        subtract(np.ones(2, "f4"), np.ones(2, "f4"), out=out)


def test_autograd_sees_that_out_was_written(subtract):
    x, y = torch.ones(2, requires_grad=True), torch.ones(2)
    product = (x * y).sum()
    subtract(torch.ones(2), torch.ones(2), out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(quenchrt.Error, match="gradient"):
        subtract(y, y, out=x)


def test_takes_any_dlpack_producer(subtract, device):
    a, b, y = (torch.tensor(values, device=device) for values in ([5.0, 7], [1.0, 2], [0.0, 0]))
    assert subtract(Foreign(a), Foreign(b)).tolist() == [4, 5]
    assert subtract(a, Foreign(b)).tolist() == [4, 5]
    out = Foreign(y)
    assert subtract(Foreign(a), Foreign(b), out=out) is out
    assert y.tolist() == [4, 5]


def test_pickles(dense, engine):
    x = dense.input(3)
    for other in pickle.loads(pickle.dumps(engine)), copy.deepcopy(engine):
        assert (other.device, other.precision) == (engine.device, "fp32")
        dense.check(x, other.run({"x": x}))


def test_a_pickle_opens_without_its_gpu(dense, auto_device):
    unpickle, (plan, _) = quenchrt.build(dense.path).__reduce__()
    assert unpickle(plan, "cuda:99").device == "cpu"


def test_builds_a_model_proto(dense):
    x = dense.input(3)
    dense.check(x, quenchrt.build(onnx.load(dense.path), device="cpu").run({"x": x}))


@torch.no_grad()
def test_builds_what_pytorch_exports(tmp_path):
    module, x = torch.nn.Linear(32, 16).eval(), torch.randn(3, 32)
    program = torch.export.export(module, (x,))
    for model in program, torch.onnx.export(program, verbose=False):
        quenchrt.build(model, device="cpu").save(tmp_path / "model.plan")
        torch.testing.assert_close(quenchrt.load(tmp_path / "model.plan", "cpu")(x), module(x))
    with pytest.raises(quenchrt.Error, match=r"quenchrt\.compile"):
        quenchrt.build(module)
