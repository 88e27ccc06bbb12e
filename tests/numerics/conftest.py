"""Property tests of docs/numerics.md. NumPy or ONNX Runtime is the judge."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

GPU_SWITCHES = {
    "first": {"QUENCH_TACTIC": "#0"},
    "second": {"QUENCH_TACTIC": "#1"},
    "third": {"QUENCH_TACTIC": "#2"},
    "later": {"QUENCH_TACTIC": "#11"},
    "portable": {"QUENCH_TACTIC": "#1", "QUENCH_PORTABLE": "1"},
    "library": {"QUENCH_TACTIC": "cu#0"},
}


class Model:
    """A graph in ONNX's text form, whose output is y unless it says otherwise."""

    def __init__(self, device, graph, **weights):
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
        for name, weight in weights.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
        self._device, self._bytes = device, model.SerializeToString()

    def build(self, precision, **options):
        return quenchrt.build(self._bytes, precision, device=self._device, **options)

    def run(self, precision, **feeds):
        shapes = {name: array.shape for name, array in feeds.items()}
        return self.build(precision, shapes=shapes).run(feeds)["y"]

    def as_written(self, **feeds):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self._bytes, options).run(["y"], feeds)[0]


@pytest.fixture(params=["cpu", *GPU_SWITCHES])
def model(request, monkeypatch):
    """Makes models that run on the CPU, or on a GPU with each of several tactics forced."""
    device = "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")
    for name, value in GPU_SWITCHES.get(request.param, {}).items():
        monkeypatch.setenv(name, value)
    return lambda graph, **weights: Model(device, graph, **weights)


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


@pytest.fixture
def error():
    """Relative, in the L2 norm."""

    def measure(actual, expected):
        expected = np.asarray(expected, np.float64)
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    return measure
