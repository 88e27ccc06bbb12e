"""`quench bench`: sweeps, and the comparison with ONNX Runtime."""

import json
import venv

import onnxruntime
import pytest

import quenchrt


def shapes_in(result):
    return [point["inputs"][0]["at"] for point in json.loads(result.stdout)]


def test_a_model_is_tuned_for_each_batch_size(dense, device, quench):
    result = quench(
        "bench", "--batch", "1,5", dense.path, "--seconds=0", "--json", "--device", device
    )
    assert shapes_in(result) == [[1, 32], [5, 32]]
    profiles = json.loads(result.stdout)[0]["profiles"]
    assert [profile["x"]["opt"] for profile in profiles] == [[1, 32], [5, 32]]


def test_batch_sizes_are_crossed_with_profiles(write_model, quench, tmp_path):
    model = write_model("(float[batch,length] x) => (float[batch,length] y) { y = Neg(x) }")
    shapes = "--shape=x=1..2..4,7", "--shape=x=3,9"
    plan = tmp_path / "plan"
    quench("build", model, "-o", plan, *shapes)
    for subject in [model, *shapes], [plan]:
        bench = "bench", *subject, "--seconds=0", "--json"
        assert shapes_in(quench(*bench, "--sweep")) == [[2, 7], [3, 9]]
        assert shapes_in(quench(*bench, "--batch=1,6")) == [[1, 7], [6, 7]]
        crossed = shapes_in(quench(*bench, "--batch=1,6", "--sweep"))
        assert crossed == [[1, 7], [6, 7], [1, 9], [6, 9]]


def test_onnxruntime_runs_the_same_inputs(dense, quench):
    bench = "bench", dense.path, "--seconds=0", "--against=onnxruntime", "--device=cpu"
    result = json.loads(quench(*bench, "--json").stdout)
    peer = result["peer"]
    assert (peer["version"], peer["device"], peer["runs"]) == (onnxruntime.__version__, "cpu", 10)
    medians = peer["latency_ms"]["median"], result["latency_ms"]["median"]
    assert peer["speedup"] == pytest.approx(medians[0] / medians[1])
    assert peer["difference"] < 1e-6

    *_, heading, first, second = quench(
        *bench, "--batch=2,3", "--precision=fp16"
    ).stdout.splitlines()
    assert "onnxruntime ms" in heading
    assert (first.split()[0], second.split()[0]) == ("x=2,32", "x=3,32")
    assert 1e-5 < float(second.split()[-1]) < 1e-2


def test_a_missing_peer_is_explained(dense, quench, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare")
    bench = "bench", dense.path, "--seconds=0", "--against=onnxruntime"
    for python, message in ("bare/bin/python", "Install onnxruntime"), ("absent", "cannot start"):
        monkeypatch.setenv("QUENCH_PYTHON", str(tmp_path / python))
        assert message in quench(*bench, status=2).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("model.onnx --batch 0", "not a batch size"),
        ("model.onnx --batch 1,many", "--batch"),
        ("model.onnx --sweep --input x=x.npy", "--input cannot go with"),
        ("model.onnx --against tvm", "onnxruntime"),
        ("plan --against onnxruntime", "Give the ONNX model"),
    ],
)
def test_refusals(dense, quench, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    quenchrt.build(dense.path, device="cpu").save("plan")
    result = quench("bench", *command.split(), status=2)
    assert message in result.stderr
    assert not result.stdout
