"""The Python interface, on NumPy arrays."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import quenchrt


def test_builds_describes_and_runs(dense, device):
    shapes = {"x": ((1, 32), (4, 32), (8, 32))}
    engine = quenchrt.build(dense.path, precision="FP32", shapes=shapes, device=device)
    assert engine.inputs == [quenchrt.TensorInfo("x", np.dtype("float32"), ("rows", 32))]
    assert [(y.name, y.shape) for y in engine.outputs] == [("y", ("rows", 16)), ("sums", ("rows",))]
    for rows in 1, 4, 8, 100, 0:
        x = dense.input(rows)
        outputs = engine.run({"x": x})
        assert list(outputs) == ["y", "sums"]
        dense.check(x, outputs)


def test_half_precision_keeps_the_models_types(dense, device):
    x = dense.input(5)
    engine = quenchrt.build(dense.path.read_bytes(), precision="fp16", device=device)
    dense.check(x, engine.run({"x": x}), tolerance=2e-2)


def test_takes_arrays_however_they_are_stored(dense, device):
    engine = quenchrt.build(dense.path, "fp32", device=device)
    x = dense.input(6)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for form in np.asfortranarray(x), x.astype(">f4"), read_only, misaligned, strided:
        dense.check(x, engine.run({"x": form}))


@pytest.mark.parametrize(
    ("onnx_type", "dtype"),
    [
        ("bool", np.bool_),
        ("uint8", np.uint8),
        ("int64", np.int64),
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("double", np.float64),
    ],
)
def test_element_types_and_scalars(write_model, device, onnx_type, dtype):
    graph = "(T[2,3] x, T s) => (T[3,2] y, T t) { y = Transpose(x)  t = Identity(s) }"
    path = write_model(re.sub(r"\bT\b", onnx_type, graph))
    x = np.arange(6).reshape(2, 3).astype(dtype)
    outputs = quenchrt.build(path, device=device).run({"s": x[0, 1], "x": x})
    np.testing.assert_array_equal(outputs["y"], x.T, strict=True)
    np.testing.assert_array_equal(outputs["t"], np.array(1, dtype), strict=True)


def test_odd_interfaces(write_model, device):
    """No input, an output listed twice, an input that is an output, and one that nothing reads."""
    path = write_model("() => (float[2] y, float[2] y) { y = Neg(w) }", w=np.ones(2, "f4"))
    assert quenchrt.build(path, device=device).run({})["y"].tolist() == [-1, -1]

    path = write_model("(float[n] x, float[m] unused) => (float[n] x, float[n] y) { y = Neg(x) }")
    x = np.ones(3, "f4")
    outputs = quenchrt.build(path, device=device).run({"x": x, "unused": x[:2]})
    assert outputs["x"].tolist() == (-outputs["y"]).tolist() == [1, 1, 1]


def test_profiles_supply_a_rank_that_the_model_leaves_open(write_model, device):
    path = write_model("(float[] x) => (float[] y) { y = Neg(x) }")
    engine = quenchrt.build(path, shapes={"x": ((1, 2), (2, 2), (3, 2))}, device=device)
    assert engine.outputs[0].shape == ("x_0", 2)
    assert engine.inspect()["outputs"][0]["at"] == [2, 2]
    assert engine.run({"x": np.ones((3, 2), "f4")})["y"].sum() == -6
    with pytest.raises(quenchrt.Error, match="a profile that covers them"):
        engine.run({"x": np.ones((4, 2), "f4")})


def test_many_threads_run_one_engine(dense, device):
    engine = quenchrt.build(dense.path, "fp32", {"x": ((1, 32), (4, 32), (8, 32))}, device)
    inputs = [dense.input(1 + call % 12) for call in range(300)]
    with ThreadPoolExecutor(6) as pool:
        for x, outputs in zip(
            inputs, pool.map(lambda x: engine.run({"x": x}), inputs), strict=True
        ):
            dense.check(x, outputs)


def test_inspects_and_profiles(dense, device):
    engine = quenchrt.build(dense.path, shapes=[{"x": (3, 32)}, {"x": (64, 32)}], device=device)
    report = engine.inspect()
    assert report["outputs"][0]["at"] == [3, 16]
    assert report["kernels"] == sum(step["kernels"] for step in report["steps"]) > 0
    assert report["weight_bytes"] >= 32 * 16 * 4
    assert {"product", "total"} <= {node for step in report["steps"] for node in step["nodes"]}

    steps = engine.profile({"x": dense.input(64)})
    assert all(step.pop("ms") >= 0 for step in steps)
    assert sum(step.pop("operations") for step in steps) == 2 * 64 * 32 * 16
    for step in steps:
        assert step.pop("precision") in ([""] if step["kind"] == "arguments" else ["fp32", "tf32"])
    assert steps == engine.inspect({"x": (64, 32)})["steps"]


def test_says_once_when_and_why_it_chooses_the_cpu(dense, monkeypatch):
    monkeypatch.setenv("QUENCH_LOG", "info")
    monkeypatch.setenv("QUENCH_CACHE", str(dense.path / "no folder"))
    monkeypatch.delenv("QUENCH_DEVICE", raising=False)
    script = f"""if True:
        import os, quenchrt
        for device in "", "", "cpu", "cpu":
            os.environ["QUENCH_DEVICE"] = device
            print(quenchrt.build({str(dense.path)!r}, effort=0).device)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    first, _, _, last = result.stdout.split()
    assert result.stderr.count("using the CPU, as there is no usable GPU: ") == (first == "cpu")
    assert (last, result.stderr.count("as asked (from QUENCH_DEVICE)")) == ("cpu", 1)
    assert result.stderr.count("without storing to the cache") == (first != "cpu")


def test_a_signal_stops_a_build(write_model, tmp_path):
    chain = "\n".join(f"x{i + 1} = Sin(x{i})" for i in range(3000))
    path = write_model(f"(float[4] x0) => (float[4] x3000) {{ {chain} }}")
    dump = tmp_path / "dump"

    def interrupt_once_begun(*_):
        if dump.exists():
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGALRM, interrupt_once_begun)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    try:
        with pytest.raises(KeyboardInterrupt):
            quenchrt.build(path, device="cpu", dump=dump)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert not (dump / "default/schedule.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp4"}, "not a precision"),
        ({"precision": "int8"}, "int8 needs typical inputs"),
        ({"tolerance": "1%"}, "tolerance must be a number"),
        ({"samples": []}, "samples is empty"),
        ({"device": "tpu"}, "not a device"),
        ({"device": "cuda:99"}, "99"),
        ({"effort": 9}, "from 0 to 5"),
        ({"shapes": {"x": ((1, 32), (2, 32))}}, "one shape or three"),
        ({"shapes": {"x": (-1, 32)}}, 'a size of "x"'),
        ({"shapes": {"x": (1, 33)}}, "fixed at 32 in the model"),
        ({"shapes": {"z": (1, 32)}}, '"z", which is not an input'),
        ({"shapes": "x"}, "shapes must map"),
    ],
)
def test_refuses_wrong_arguments(dense, arguments, message):
    with pytest.raises(quenchrt.Error, match=message):
        quenchrt.build(dense.path, **arguments)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": np.zeros((2, 31), "f4")}, r'"x" has the shape \[2,31\].*takes \[rows,32\]'),
        ({"x": np.zeros(32, "f4")}, r'"x" has the shape \[32\]'),
        ({"x": np.zeros((2, 32))}, "is float64, but the model takes float32"),
        ({"x": None}, "is object"),
        ({"X": np.zeros((2, 32), "f4")}, 'no input "X"; input "x" is missing'),
        ({}, r"The inputs are x: float32\[rows,32\]"),
        (np.zeros((2, 32), "f4"), "must map input names"),
    ],
)
def test_refuses_wrong_feeds(dense, feeds, message):
    with pytest.raises(quenchrt.Error, match=message):
        quenchrt.build(dense.path, device="cpu").run(feeds)


def test_refuses_what_is_not_onnx(tmp_path):
    with pytest.raises(quenchrt.Error, match="No such file"):
        quenchrt.build(tmp_path / "absent.onnx")
    with pytest.raises(quenchrt.Error, match="not an ONNX"):
        quenchrt.build(b"these are some words")
    with pytest.raises(quenchrt.Error, match="must be a path"):
        quenchrt.build(onnx.GraphProto())


def test_lists_every_unsupported_operator(write_model):
    path = write_model("""(float[4] x) => (float[4] z) {
        [first] a = Frobnicate(x)  b = Relu(a)  [second] z = Quux(b) }""")
    with pytest.raises(quenchrt.Error) as refusal:
        quenchrt.build(path)
    assert all(word in str(refusal.value) for word in ("Frobnicate", "first", "Quux", "second"))


def test_weights_may_lie_beyond_4_gb_in_their_file(write_model):
    w = np.arange(6, dtype=np.float32)
    path = write_model("(float[6] x) => (float[6] y) { y = Mul(x, w) }", w=w)
    model, offset = onnx.load(path), 5 << 30
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin", offset, 24)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with open(path.with_name("w.bin"), "wb") as sparse:
        sparse.seek(offset)
        sparse.write(w.tobytes())
    np.testing.assert_array_equal(quenchrt.build(path, device="cpu").run({"x": w})["y"], w * w)
