"""The ONNX project's own test cases for single operators, through `quenchrt.backend`.

A case passes, or is refused for a reason listed here. A few expect what ONNX does not define, or
what is wrong. Those count as failed, and must meet a corrected expectation.
"""

import re
import warnings
from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import quenchrt
from quenchrt import backend

# A pattern for the name, then one for the message.
REFUSED = {
    "ai_onnx_ml_|adagrad|adam|(nesterov_)?momentum|image_decoder": "not supported",
}


def either_bit(case, feeds, got, expected):
    return (got != 0).astype(expected.dtype)


def by_its_own_mask(case, feeds, got, expected):
    x, ratio, _ = feeds.values()
    return got if got.dtype == bool else np.where(got != 0, x / (1 - ratio), 0)


def where_in_range(case, feeds, got, expected):
    (x, *_), limits = feeds.values(), ml_dtypes.iinfo(expected.dtype)
    return np.where((limits.min <= x) & (x <= limits.max), expected, got)


def by_the_reference(case, feeds, got, expected):
    return ReferenceEvaluator(case.model).run(None, feeds)[0]


def by_onnx_runtime(case, feeds, got, expected):
    return onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)[0]


def without_noise(case, feeds, got, expected):
    return np.where(abs(expected) < 1e-6, 0, expected)


def two_steps_out(case, feeds, got, expected):
    return np.where(abs(got - expected) <= 2 * np.spacing(abs(expected)), got, expected)


# A pattern for the name, then the reason and the corrected expectation.
DIFFERENT = {
    "bernoulli": ("the case expects the numbers of NumPy's generator", either_bit),
    "training_dropout(?!_zero_ratio)": (
        "the case expects the numbers of NumPy's generator",
        by_its_own_mask,
    ),
    "cast(like)?_FLOAT(16)?_to_U?INT4": ("ONNX leaves values out of range open", where_in_range),
    "logsoftmax_small_log_probability.*expanded": (
        "the case's own formula loses 1e-8 beside 1",
        by_the_reference,
    ),
    "dft_inverse": ("the case expects NumPy's rounding errors in place of 0", without_noise),
    "attention_4d_causal_fp16_expanded": ("the case rounds to half at every step", two_steps_out),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts taps beyond the padding, which ONNX Runtime and PyTorch do not",
        by_onnx_runtime,
    ),
}

FOREIGN_TYPES = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128}


def port_types(model):
    return [entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)]


def has_only_numeric_tensors(model):
    return all(
        0 < number <= TensorProto.FLOAT8E8M0 and number not in FOREIGN_TYPES
        for number in port_types(model)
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
    """For each output: the feeds, the result and what it should be."""
    prepared = backend.prepare(case.model, device, effort=0)
    names = [entry.name for entry in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feeds = dict(zip(names, map(to_array, inputs), strict=True))
        for got, expected in zip(prepared.run(feeds), map(to_array, outputs), strict=True):
            yield feeds, got, expected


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


@cache
def shortfall(position, device):
    """Why that case does not pass, or None if it does. Raises if the reason is not listed."""
    case = CASES[position]
    try:
        results = list(run(case, device))
    except quenchrt.Error as error:
        reason = listed(REFUSED, case)
        if reason is None or reason not in str(error):
            raise
        return f"refused: {reason}"
    reason = None
    for feeds, got, expected in results:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        try:
            assert_close(case, got, expected)
        except AssertionError:
            if not listed(DIFFERENT, case):
                raise
            reason, corrected = listed(DIFFERENT, case)
            assert_close(case, got, corrected(case, feeds, got, expected))
    return reason


@pytest.mark.parametrize(
    "position", range(len(CASES)), ids=lambda i: CASES[i].name.removeprefix("test_")
)
def test_node_case(position, device):
    model = CASES[position].model
    if not has_only_numeric_tensors(model):
        with pytest.raises(quenchrt.Error, match=r"not a tensor|not supported"):
            backend.prepare(model, device).run([np.zeros(1)] * len(model.graph.input))
    elif reason := shortfall(position, device):
        pytest.xfail(reason)


@pytest.mark.parametrize(("narrow", "least"), [(False, 0.97), (True, 0.9)])
def test_share_that_passes(narrow, least, device):
    """Among the cases with NumPy's own types, and among those with bfloat16 or narrower ones."""
    verdicts = [
        shortfall(position, device) is None
        for position, case in enumerate(CASES)
        if has_only_numeric_tensors(case.model)
        and (max(port_types(case.model)) >= TensorProto.BFLOAT16) == narrow
    ]
    print(f"{sum(verdicts)} of {len(verdicts)} pass")
    assert np.mean(verdicts) >= least
