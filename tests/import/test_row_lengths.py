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
