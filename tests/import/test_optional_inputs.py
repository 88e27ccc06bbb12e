"""An initializer that is also an input has a default, and can be fed."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from small_models import check_runs, normal, to_model

import quenchrt
from quenchrt import backend

MODEL = to_model(
    """(float[b,4] x, float[4,n] w, float gain, int64[2] shape) => (y) {
        p = MatMul(x, w) s = Mul(p, gain) y = Reshape(s, shape) }""",
    w=normal(4, 6),
    gain=2.0,
    shape=[-1, 2],
)
X = {"x": normal(3, 4)}
RUNS = [X, X | {"gain": 3.0}, X, X | {"w": normal(4, 2), "shape": [1, 6]}, X | {"gain": 5.0}]


def test_defaults_are_constants_until_they_are_fed(device):
    engine = quenchrt.build(MODEL, "fp32", device=device, effort=0)
    assert [info.name for info in engine.inputs] == ["x"]
    assert engine.optional_inputs == ["w", "gain", "shape"]
    # As a constant, the gain is folded into the weights.
    assert not any("Mul" in step["operators"] for step in engine.inspect()["steps"])
    check_runs(engine, MODEL, RUNS)


def test_a_plan_keeps_them(device):
    plan = quenchrt.build(MODEL, "fp32", device=device, effort=0).serialize()
    check_runs(quenchrt.load(plan, device), MODEL, RUNS)


def test_a_profile_may_name_them(device):
    shapes = {"x": (3, 4), "w": ((4, 1), (4, 2), (4, 8))}
    check_runs(quenchrt.build(MODEL, "fp32", shapes, device, effort=0), MODEL, RUNS)


def test_the_command_takes_them(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    np.save(tmp_path / "x.npy", X["x"])
    np.save(tmp_path / "gain.npy", np.float32(3))
    line = "run m.onnx --device cpu --input x=x.npy --input gain=gain.npy -o out"
    command = "import sys; from quenchrt._cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", command, *line.split()], cwd=tmp_path, check=True)
    expected = (X["x"] @ normal(4, 6) * 3).reshape(-1, 2)
    np.testing.assert_allclose(np.load(tmp_path / "out/y.npy"), expected, 1e-4, 1e-5)


def test_the_backend_takes_them_by_name():
    prepared = backend.prepare(onnx.load_from_string(MODEL))
    (plain,) = prepared.run([X["x"]])
    np.testing.assert_allclose(prepared.run(X | {"gain": np.float32(4)})[0], plain * 2, 1e-5)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"gain": np.float32(1)}, 'input "x" is missing'),
        (X | {"gain": np.float32(1), "other": np.float32(1)}, '^the model has no input "other"'),
        (X | {"gain": np.float64(1)}, '"gain" is float64'),
        (X | {"w": normal(5, 6)}, '"w" has the shape'),
    ],
)
def test_wrong_feeds_are_named(feeds, message):
    with pytest.raises(quenchrt.Error, match=message):
        quenchrt.build(MODEL, device="cpu").run(feeds)
