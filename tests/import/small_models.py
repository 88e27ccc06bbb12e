"""Small models from ONNX's text syntax, and ONNX Runtime as their judge."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def to_array(value):
    """Python's floats become float32."""
    array = np.asarray(value)
    is_plain = not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if is_plain and array.dtype == np.float64 else array


def to_model(graph, opset=18, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {graph}')
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(to_array(value), name))
    return model.SerializeToString()


def check_runs(engine, model, runs, tolerance=1e-4):
    """Each run is a dict of feeds."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    for run in runs:
        feeds = {name: to_array(value) for name, value in run.items()}
        for got, expected in zip(engine.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
