"""The ONNX project's own test cases for single operators, through `quenchrt.backend`.

A case passes, or is refused for a reason listed here, or differs for a reason listed here.
"""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases

import quenchrt
from quenchrt import backend

# A pattern for the name, then one for the message.
REFUSED = {
    "ai_onnx_ml_|adagrad|adam|(nesterov_)?momentum|flexattention(?!.*expanded)": "not supported",
    "image_decoder|tfidfvectorizer|dequantizepacked": "not supported",
    "training_dropout(?!_zero_ratio)": "training mode",
    "nonmaxsuppression|unique": "not supported",
    "nonzero|compress": "shape would depend on the data",
    "bitcast": "only for constants",
    "scan_sum": "operator set 8",
}

DIFFERENT = {
    "bernoulli": "the case expects the numbers of NumPy's generator",
    "cast(like)?_FLOAT(16)?_to_U?INT4": "the case has values out of range, which ONNX leaves open",
    "logsoftmax_small_log_probability.*expanded": "its own formula loses 1e-8 beside 1",
    "dft_inverse": "the case expects NumPy's rounding errors where the result is 0",
    "attention_4d_causal_fp16_expanded": "the case expects rounding to half after every step",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts taps beyond the padding, which ONNX Runtime and PyTorch do not"
    ),
}

FOREIGN_TYPES = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128}


def has_only_numeric_tensors(model):
    types = [
        entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)
    ]
    return all(
        0 < number <= TensorProto.FLOAT8E8M0 and number not in FOREIGN_TYPES for number in types
    )


def listed(table, case):
    return next(
        (value for name, value in table.items() if re.match(f"test_({name})", case.name)), None
    )


def to_array(value):
    return (
        onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    )


def run(case, device):
    """Pairs of a result and what it should be."""
    prepared = backend.prepare(case.model, device, effort=0)
    return [
        pair
        for inputs, outputs in case.data_sets
        for pair in zip(
            prepared.run(list(map(to_array, inputs))), map(to_array, outputs), strict=True
        )
    ]


def assert_close(case, got, expected):
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(got, expected)
        return
    # As in ONNX's own runner, bfloat16 may be two of its steps out.
    rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases(None)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_node_case(case, device):
    if not has_only_numeric_tensors(case.model):
        with pytest.raises(quenchrt.Error, match=r"not a tensor|not supported"):
            backend.prepare(case.model, device).run([np.zeros(1)] * len(case.model.graph.input))
        return
    try:
        pairs = run(case, device)
    except quenchrt.Error as error:
        reason = listed(REFUSED, case)
        if reason is None or reason not in str(error):
            raise
        pytest.xfail(f"refused: {reason}")
    for got, expected in pairs:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        try:
            assert_close(case, got, expected)
        except AssertionError:
            if reason := listed(DIFFERENT, case):
                pytest.xfail(reason)
            raise
