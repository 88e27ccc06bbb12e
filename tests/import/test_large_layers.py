"""Layers that take other paths once they are large, spelled as exporters spell them."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

ERROR_LIMITS = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def to_model(graph, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    return model.SerializeToString()


def relative_error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("closed", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("length", [333, 1100])
def test_causal_attention_over_padded_text(length, closed, precision, device):
    model = to_model(
        f"""(float[4,2,{length},64] x, bool[4,1,1,{length}] kept) => (y) {{
            k = Transpose<perm=[0,1,3,2]>(x)  dots = MatMul(x, k)  scores = Mul(dots, scale)
            open = And(past, kept)  masked = Where(open, scores, closed)
            weights = Softmax(masked)  y = MatMul(weights, x) }}""",
        past=np.tri(length, dtype=bool),
        scale=np.float32(1 / 32),
        closed=np.float32(closed),
    )
    x, place = normal(4, 2, length, 64), np.arange(length)
    kept = np.array([place >= 0, place >= 200, place < 150, place % 7 != 3])[:, None, None]
    scores = np.where(np.tri(length, dtype=bool) & kept, x @ x.swapaxes(2, 3) / 32, closed)
    # A row that is wholly closed gives zeros if the mask is infinite, and else the mean.
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), np.finfo(np.float32).min))
    expected = weights @ x / np.maximum(weights.sum(-1, keepdims=True), 1)

    got = quenchrt.build(model, precision, device=device).run({"x": x, "kept": kept})["y"]
    assert relative_error(got, expected) < ERROR_LIMITS[precision]


CONVOLUTIONS = {
    "after upsampling": (
        """large = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
            x, , scales)  y = Conv<pads=[1,1,1,1]>(large, w)""",
        (64, 64, 3, 3),
        (64, 48, 50),
    ),
    "few filters": ("y = Conv<pads=[3,3,3,3]>(x, w)", (3, 16, 7, 7), (16, 250, 300)),
    "narrow groups": ("y = Conv<group=16, pads=[1,1,1,1]>(x, w)", (64, 4, 3, 3), (64, 30, 33)),
    "long strides": ("y = Conv<strides=[4,4], pads=[3,3,3,3]>(x, w)", (32, 3, 7, 7), (3, 90, 101)),
}


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, precision, device):
    nodes, weights, (channels, height, width) = CONVOLUTIONS[name]
    model = to_model(
        f"(float[1,{channels},h,w] x) => (y) {{ {nodes} }}",
        w=normal(*weights) / 16,
        **({"scales": np.float32([1, 1, 2, 2])} if "Resize" in nodes else {}),
    )
    shapes = [(1, channels, 1, 2), (1, channels, height, width), (1, channels, height + 7, width)]
    engine = quenchrt.build(model, precision, {"x": shapes}, device)
    session = onnxruntime.InferenceSession(model)
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        (expected,) = session.run(None, feeds)
        assert relative_error(engine.run(feeds)["y"], expected) < ERROR_LIMITS[precision]


def test_a_long_selection(device):
    model = to_model(
        "(float[n] x) => (y) { large = Greater(x, one)  y = NonZero(large) }", one=np.float32(1)
    )
    engine = quenchrt.build(model, "fp32", {"x": ((0,), (100_000,), (300_000,))}, device)
    for length in (100_000, 0, 2047, 2049, 299_999):
        x = normal(length)
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.nonzero(x > 1))
