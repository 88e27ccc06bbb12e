"""The `trtexec` command. tests/cli covers the syntax of its flags."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import quenchrt
from quenchrt import _native

pytestmark = pytest.mark.usefixtures("auto_device")

BUILD = "--onnx=model.onnx --noTF32 --minShapes=x:1x32 --optShapes=x:8x32 --maxShapes=x:64x32"
BRIEFLY = "--warmUp=0 --duration=0"


@pytest.fixture
def trtexec(tmp_path, monkeypatch, capfd):
    """Runs it in the model's folder, and expects that verdict."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, verdict="PASSED"):
        status = _native.run_trtexec([word.encode() for word in shlex.split(arguments)])
        out, err = capfd.readouterr()
        last = out.splitlines()[-1]
        assert last.startswith(f"&&&& {verdict} TensorRT.trtexec [TensorRT v101303]"), err
        assert (status == 0) == (verdict == "PASSED")
        return out + err

    return run


def read_json(name):
    return json.loads(Path(name).read_text())


def test_builds_times_and_prints_the_summary(dense, trtexec, device):
    log = trtexec(f"{BUILD} {BRIEFLY} --useCudaGraph --infStreams=2 --exportTimes=times.json")
    number = r"[\d.e+-]+"
    names = "min", "max", "mean", "median", *(rf"percentile\({p}%\)" for p in (90, 95, 99))
    figures = ", ".join(f"{name} = {number} ms" for name in names)
    titles = "Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"
    for line in (
        f"Engine built in {number} sec.",
        "=== Performance summary ===",
        f"Throughput: {number} qps",
        *(f"{title}: {figures}" for title in titles),
        f"Total Host Walltime: {number} s",
        f"Total GPU Compute Time: {number} s",
    ):
        assert re.search(rf"^\[[\d/]+-[\d:]+\] \[I\] {line}$", log, re.MULTILINE), line

    runs = read_json("times.json")
    assert len(runs) == 10
    for run in runs:
        assert run["startH2dMs"] <= run["startComputeMs"] < run["endComputeMs"] <= run["endD2hMs"]
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"])


def test_runs_a_plan_on_given_inputs_and_exports_json(dense, trtexec, device):
    log = trtexec(f"{BUILD} --saveEngine=plan --skipInference --profilingVerbosity=detailed")
    assert "Throughput" not in log
    x = dense.input(3)
    x.tofile("x.bin")
    exports = "--exportOutput=output --exportProfile=profile --exportLayerInfo=layers"
    trtexec(f"--loadEngine=plan --shapes=x:3x32 --loadInputs=x:x.bin {BRIEFLY} {exports}")

    outputs = {
        each["name"]: np.float32(each["values"]).reshape(*map(int, each["dimensions"].split("x")))
        for each in read_json("output")
    }
    dense.check(x, outputs)
    count, *times = read_json("profile")
    assert count == {"count": 10}
    assert sum(layer["percentage"] for layer in times) == pytest.approx(100)
    layers = read_json("layers")["Layers"]
    assert [layer["Name"] for layer in layers] == [layer["name"] for layer in times]


def test_dumps_the_bytes_of_the_bindings_and_the_profiles(dense, trtexec):
    x = dense.input(3)
    x.tofile("x.bin")
    run = f"{BUILD} {BRIEFLY} --shapes=x:3x32 --dumpRawBindingsToFile --dumpOptimizationProfile"
    log = trtexec(f"{run} --loadInputs=x:x.bin --idleTime=1 --useManagedMemory")
    assert "Model input x (profile 0): min=1x32, opt=8x32, max=64x32" in log
    assert "no effect here: --idleTime --useManagedMemory" in log
    assert Path("x.input.3.32.fp32.raw").read_bytes() == x.tobytes()
    outputs = {}
    for path in Path().glob("*.output.*.fp32.raw"):
        name, _, *shape, _, _ = path.name.split(".")
        outputs[name] = np.fromfile(path, np.float32).reshape(*map(int, shape))
    dense.check(x, outputs)
    assert "--loadInputs" in trtexec(f"{run} --loadInputs=x:x.input.3.32.fp32.raw", "FAILED")


def test_times_the_opening_of_a_plan_and_stops(dense, trtexec):
    log = trtexec(f"{BUILD} --timeDeserialize --iterations=2")
    assert re.search(r"Total deserialization time = \S+ milliseconds in 2 iterations", log)
    assert "Throughput" not in log


def test_calibrates_at_the_shapes_given_for_that(dense, trtexec):
    def plan(flags):
        second = "--profile=1 --optShapes=x:1x32"
        trtexec(f"{BUILD} {second} --int8 {flags} --saveEngine=plan --skipInference")
        return Path("plan").read_bytes()

    assert plan("--calibProfile=1") == plan("--optShapesCalib=x:1x32") != plan("")
    assert "no profile 1" in trtexec(f"{BUILD} --calibProfile=1", "FAILED")


def test_formats_change_the_types_of_the_bindings(dense, trtexec):
    formats = "--inputIOFormats=fp16:chw --outputIOFormats=fp32:chw,fp16:chw"
    log = trtexec(f"--onnx=model.onnx --fp16 {formats} --saveEngine=plan --buildOnly")
    assert '[W] input "x" is dynamic, but has no shapes. It is built as 1x32' in log
    engine = quenchrt.load("plan")
    assert engine.precision == "fp16"
    assert [port.dtype for port in (*engine.inputs, *engine.outputs)] == ["f2", "f4", "f2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--onnx=absent.onnx", "absent.onnx"),
        ("--onnx=model.onnx --shapes=z:1x32", 'no input "z". Its inputs are "x"'),
        (f"{BUILD} --shapes=x:65x32", "65x32, but the profile allows 1x32 to 64x32"),
        (f"{BUILD} --loadInputs=x:nvidia.plan", 'has 64 bytes, but input "x" is float32 8x32'),
        (f"{BUILD} --int8 --calib=nvidia.plan", "not a calibration cache"),
        ("--loadEngine=nvidia.plan", "Delete it, and build again from the ONNX model"),
    ],
)
def test_failures(dense, trtexec, arguments, message):
    Path("nvidia.plan").write_bytes(b"ftrt" + bytes(60))
    assert message in trtexec(arguments, "FAILED")
