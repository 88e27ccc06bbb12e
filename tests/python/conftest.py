import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser


@pytest.fixture
def write_model(tmp_path):
    """Saves a graph, given in ONNX's text form, with these weights."""

    def write(graph, **weights):
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
        model.graph.initializer.extend(numpy_helper.from_array(w, n) for n, w in weights.items())
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


class Dense:
    """y = relu(x @ w) and its row sums, for any number of rows."""

    def __init__(self, write_model):
        self._random = np.random.default_rng(0)
        self._w = self._random.standard_normal((32, 16), np.float32)
        self.path = write_model(
            """(float[rows,32] x) => (float[rows,16] y, float[rows] sums) {
                [product] p = MatMul(x, w)
                [clip] y = Relu(p)
                [total] sums = ReduceSum<keepdims = 0>(y, axes)
            }""",
            w=self._w,
            axes=np.array([1]),
        )

    def input(self, rows):
        return self._random.standard_normal((rows, 32), np.float32)

    def check(self, x, outputs, tolerance=1e-4):
        y = np.maximum(x @ self._w, 0)
        for name, expected in ("y", y), ("sums", y.sum(1)):
            np.testing.assert_allclose(outputs[name], expected, tolerance, tolerance, strict=True)


@pytest.fixture
def dense(write_model):
    return Dense(write_model)


@pytest.fixture
def quench():
    """Runs the command in a new process, and expects that exit status."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "quenchrt._cli", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def null_driver():
    """The environment in which a process finds it."""
    folder = Path(os.environ.get("QUENCH_BUILD", "build/release")).resolve() / "null_driver"
    if not folder.is_dir():
        pytest.skip("needs the C++ tests' build folder in QUENCH_BUILD")
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "QUENCH_DEVICE": "cuda"}


@pytest.fixture
def auto_device(request, monkeypatch):
    """For interfaces that take no device: the test's `device` or `gpu`, or else the CPU."""
    named = [name for name in ("device", "gpu") if name in request.fixturenames]
    monkeypatch.setenv("QUENCH_DEVICE", request.getfixturevalue(named[0]) if named else "cpu")
