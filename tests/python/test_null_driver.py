"""The host's side of the GPU back end, on a driver that checks its calls and runs no kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def session(write_model):
    folder = Path(os.environ.get("QUENCH_BUILD", "build/release")).resolve() / "null_driver"
    if not folder.is_dir():
        pytest.skip("needs the C++ tests' build folder in QUENCH_BUILD")
    model = write_model(
        """(float[n,32,16,16] x) => (float[n,64] y) {
            a = Conv<pads = [1,1,1,1]>(x, filters)
            b = Relu(a)
            c = GlobalAveragePool(b)
            d = Flatten(c)
            e = MatMul(d, matrix)
            y = Softmax(e)
        }""",
        filters=np.random.default_rng(0).standard_normal((64, 32, 3, 3), np.float32),
        matrix=np.eye(64, dtype=np.float32),
    )

    def run(precision, **settings):
        script = Path(__file__).with_name("null_driver_session.py")
        driver = {f"NULL_DRIVER_{name.upper()}": str(value) for name, value in settings.items()}
        environment = os.environ | driver | {"LD_LIBRARY_PATH": str(folder)}
        command = [sys.executable, script, model, precision]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("precision", "architecture"), [("fp16", 90), ("int8", 86)])
def test_makes_only_valid_calls_and_gives_everything_back(session, precision, architecture):
    result = session(precision, architecture=architecture)

    assert result.returncode == 0, result.stderr
    assert "null driver:" not in result.stderr
    first, second = json.loads(result.stdout)
    assert first["shapes"] == [[1, 64], [4, 64], [3, 64], [4, 64]]
    assert precision in first["precisions"]
    assert first["in_use"] > first["afterwards"] == second["afterwards"]


def test_a_full_gpu_is_an_error(session):
    result = session("fp16", memory=0)

    assert result.returncode == 1
    assert "memory" in result.stderr.splitlines()[-1]
