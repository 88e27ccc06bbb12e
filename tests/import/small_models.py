"""Small models from ONNX's text syntax, and ONNX Runtime as their judge."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser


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


def node_model(op_type, feeds, outputs, domain="", constants=(), dynamic=(), **attributes):
    """One node. A feed of None is left out. `outputs` gives each output's type, or None.

    The feeds named in `constants` become initializers, and `dynamic` maps a feed to the names of
    its leading axes.
    """
    inputs, initializers = [], []
    for name, array in feeds.items():
        if name in constants and array is not None:
            initializers.append(numpy_helper.from_array(array, name))
        elif array is not None:
            axes = list(dict(dynamic).get(name, ()))
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            shape = axes + list(array.shape[len(axes) :])
            inputs.append(helper.make_tensor_value_info(name, kind, shape))
    names = [f"y{i}" if dtype else "" for i, dtype in enumerate(outputs)]
    results = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in zip(names, outputs, strict=True)
        if name
    ]
    operands = ["" if array is None else name for name, array in feeds.items()]
    node = helper.make_node(op_type, operands, names, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", inputs, results, initializers)
    opsets = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": 19}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def by_onnxruntime(op_type, feeds, dtype="f4", **attributes):
    """The first output of one of ONNX's operators."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = node_model(op_type, feeds, [dtype], **attributes)
    return onnxruntime.InferenceSession(model, options).run(None, feeds)[0]


def session_as_written(model):
    """ONNX Runtime, without the rewrites that would run other operators than the model's."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def check_runs(engine, model, runs, tolerance=1e-4):
    """Each run is a dict of feeds."""
    session = session_as_written(model)
    for run in runs:
        feeds = {name: to_array(value) for name, value in run.items()}
        for got, expected in zip(engine.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
