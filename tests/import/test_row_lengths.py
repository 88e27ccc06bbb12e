"""A GPU shares a row among 1 to 1024 threads or several blocks, by its length and their number."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import quenchrt

MODEL = """<ir_version: 9, opset_import: ["": 18]>
rows (float[{rows},{length}] x)
    => (running, down, sorted, places, soft, norm, sums, column_sums, best) {{
    one = Constant<value = int64 {{1}}>()
    zero = Constant<value = int64 {{0}}>()
    last = Constant<value = int64[1] {{1}}>()
    first = Constant<value = int64[1] {{0}}>()
    all = Constant<value = int64[1] {{{length}}}>()
    gain = ConstantOfShape<value = float[1] {{2}}>(all)
    running = CumSum(x, one)
    t = Transpose(x)
    down = CumSum(t, zero)
    sorted, places = TopK(x, all)
    soft = Softmax(x)
    norm = LayerNormalization(x, gain)
    sums = ReduceSum(x, last)
    column_sums = ReduceSum(x, first)
    best = ArgMax<axis = 1>(x)
}}"""


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("length", [3 * 2**power + 1 for power in range(2, 13)])
def test_work_along_rows_matches_onnx_runtime(rows, length, device):
    model = parser.parse_model(MODEL.format(rows=rows, length=length)).SerializeToString()
    feeds = {"x": np.random.default_rng(length).standard_normal((rows, length), np.float32)}
    outputs = quenchrt.build(model, "fp32", device=device).run(feeds)
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        allowed = 1e-5 * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, 0, allowed, err_msg=name, strict=True)


def awkward_rows(length):
    """Random, rising, falling, all equal, few values, and with the best far apart but evenly."""
    random, places = np.random.default_rng(length), np.arange(length)
    noise = random.standard_normal(length)
    rows = [noise, places, -places, 0 * places, noise.round(), noise + 9 * (places % 256 < 3)]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("length", "count"),
    [(200, 1), (1024, 20), (8400, 300), (50257, 50), (70001, 1000), (5000, 1500)],
)
def test_the_best_of_a_row_are_in_stable_order(length, count, largest, device):
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]> best (float[6,n] x) => (values, places) {{
            count = Constant<value = int64[1] {{{count}}}>()
            values, places = TopK<largest = {largest}>(x, count) }}"""
    ).SerializeToString()
    shapes = {"x": ((6, count), (6, length), (6, 2 * length))}
    engine = quenchrt.build(model, "fp32", shapes, device)
    for x in map(awkward_rows, (length, count, 2 * length - 1)):
        expected = np.argsort(-x if largest else x, kind="stable")[:, :count]
        outputs = engine.run({"x": x})
        np.testing.assert_array_equal(outputs["places"], expected)
        np.testing.assert_array_equal(outputs["values"], np.take_along_axis(x, expected, 1))
