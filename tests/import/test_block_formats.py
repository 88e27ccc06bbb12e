"""DequantizePacked on random bytes, against ONNX's reference implementation."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quenchrt
from quenchrt import backend

if not onnx.defs.has("DequantizePacked"):
    pytest.skip("this release of onnx lacks the operator", allow_module_level=True)

# The bytes that hold 256 elements.
FORMATS = {
    "q1_0": 36,
    "q2_0": 72,
    "q4_0": 144,
    "q4_1": 160,
    "q5_0": 176,
    "q5_1": 192,
    "q8_0": 272,
    "q8_1": 288,
    "q2_k": 84,
    "q3_k": 110,
    "q4_k": 144,
    "q5_k": 176,
    "q6_k": 210,
    "q8_k": 292,
    "iq4_nl": 144,
    "iq4_xs": 136,
    "tq1_0": 54,
    "tq2_0": 66,
    "mxfp4": 136,
    "nvfp4": 144,
}
ROWS = 60


def node_for(name):
    return onnx.helper.make_node(
        "DequantizePacked", ["x"], ["y"], format=f"gguf:{name}", shape=[ROWS, 256], output_dtype=1
    )


@pytest.mark.parametrize("name", FORMATS)
def test_matches_the_reference(name, device):
    x = np.random.default_rng(0).integers(0, 256, ROWS * FORMATS[name], np.uint8)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(node_for(name)).run(None, {"x": x})
    (y,) = backend.run_node(node_for(name), [x], device, effort=0)
    # A product and a sum may be fused, and so round once.
    np.testing.assert_allclose(y, expected, 1e-6, 1e-37, strict=True)


def test_a_format_with_a_codebook_is_refused():
    with pytest.raises(quenchrt.Error, match='"gguf:iq2_xs" is not supported'):
        backend.run_node(node_for("iq2_xs"), [np.zeros(ROWS * 74, np.uint8)])
