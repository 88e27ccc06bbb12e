"""Scales that are cut, stale or made up never pass for good ones."""

import json
from pathlib import Path

import numpy as np
import pytest

import quenchrt
from quenchrt import _native

pytestmark = pytest.mark.usefixtures("auto_device")

RANDOM = np.random.default_rng(0)
W, V = RANDOM.standard_normal((2, 64, 64), np.float32) / 8
X, OTHER = RANDOM.standard_normal((2, 50, 64), np.float32)


@pytest.fixture(autouse=True)
def model(write_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }"
    return write_model(graph, w=W, v=V)


def build(samples=None, *flags):
    """Gives the exit status."""
    command = "build model.onnx -o plan --effort 0 --precision int8 --calibration-cache scales"
    if samples is not None:
        np.save("x.npy", samples)
        flags += "--samples", "x.npy"
    return _native.run_cli([word.encode() for word in (*command.split(), *flags)])


def error_on(x):
    expected = np.maximum(x @ W, 0) @ V
    y = quenchrt.load("plan").run({"x": x})["y"]
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def test_a_cache_that_is_cut_within_a_line_is_refused():
    assert build(X) == 0
    whole = Path("scales").read_text()
    for length in range(len(whole)):
        Path("scales").write_text(whole[:length])
        has_whole_lines = length > whole.index("\n") + 1 and "\n" in whole[length - 1 : length + 1]
        assert build() == (0 if has_whole_lines else 2), whole[:length]
        assert not has_whole_lines or error_on(X) < 0.03


@pytest.mark.parametrize("method", ["least-error", "entropy", "min-max"])
def test_a_cache_serves_samples_like_its_own_and_no_others(method, capfd):
    assert build(X, "--calibration", method) == 0
    cache = Path("scales").read_text()
    for samples in X, OTHER, OTHER[:2]:
        assert build(samples) == 0
    for samples in 30 * X, 3 * X, X / 30:
        assert build(samples) == 2
        assert "do not suit the samples" in capfd.readouterr().err
    assert Path("scales").read_text() == cache


def test_a_plan_remembers_generated_inputs(quench, capfd):
    arguments = b"--onnx=model.onnx --int8 --saveEngine=first --skipInference"
    assert _native.run_trtexec(arguments.split()) == 0
    quench("build", "first", "-o", "plan")
    capfd.readouterr()
    said = "calibrated for INT8 on generated inputs"
    engine = quenchrt.load("plan")
    assert said in capfd.readouterr().err
    assert said in quenchrt.check(engine).warnings[0]
    assert said in quench("check", "plan").stdout
    assert said in json.loads(quench("check", "plan", "--json").stdout)["warnings"][0]


def test_a_cache_remembers_them_too_and_yields_to_samples():
    Path("scales").write_text("TRT-101303-MinMaxCalibration-GeneratedInputs\nx: 3c010a14\n")
    assert build() == 0
    assert quenchrt.check(quenchrt.load("plan")).warnings
    assert build(30 * X) == 0
    assert error_on(30 * X) < 0.03
    assert not quenchrt.check(quenchrt.load("plan"), [X]).warnings


def test_a_plan_remembers_a_tolerance_met_without_samples(model):
    for samples in None, [X]:
        plan = quenchrt.build(model, "fp16", tolerance=0.01, samples=samples).serialize()
        assert bool(quenchrt.check(quenchrt.load(plan)).warnings) == (samples is None)
