"""MatMulInteger and ConvInteger run on the kernels for floats, and are exact all the same."""

import numpy as np
import pytest
import torch
from small_models import node_model

import quenchrt

PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8"]
# The input's type and zero point, then the weights'.
ZERO_POINTS = [
    (np.uint8(0), np.int8(0)),
    (np.int8(-125), np.uint8(2)),
    (np.uint8(9), np.uint8(128)),
]


def large_codes(zero_point, *shape):
    """All near the top, so that the sums outgrow float32's whole numbers as soon as they can."""
    top = np.iinfo(zero_point.dtype).max
    return np.random.default_rng(shape).integers(top - 6, top + 1, shape).astype(zero_point.dtype)


def operands(zero_points, x_shape, w_shape):
    x_zero, w_zero = map(np.asarray, zero_points)
    x, w = large_codes(x_zero, *x_shape), large_codes(w_zero, *w_shape)
    return {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero}


def centred(feeds, name):
    return feeds[name].astype(np.int64) - feeds[f"{name}_zero"]


def with_fixed_weights(device, precision, op_type, feeds, **attributes):
    model = node_model(op_type, feeds, ["i4"], constants=["w", "x_zero", "w_zero"], **attributes)
    return quenchrt.build(model, precision, device=device)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("zero_points", ZERO_POINTS)
def test_long_matrix_products(device, precision, zero_points):
    feeds = operands(zero_points, (2, 5, 1101), (1101, 24))
    got = with_fixed_weights(device, precision, "MatMulInteger", feeds).run({"x": feeds["x"]})
    np.testing.assert_array_equal(got["y0"], centred(feeds, "x") @ centred(feeds, "w"))


@pytest.mark.parametrize(
    ("precision", "zero_points", "w_shape", "groups"),
    [
        *((precision, ZERO_POINTS[0], (16, 130, 3, 3), 1) for precision in PRECISIONS),
        ("int8", ZERO_POINTS[1], (16, 70, 3, 3), 1),
        ("int8", ZERO_POINTS[2], (16, 70, 3, 3), 1),
        ("fp16", ZERO_POINTS[1], (6, 50, 3, 3), 2),
        ("fp16", ZERO_POINTS[1], (8, 1, 3, 3), 8),
        ("fp32", ZERO_POINTS[1], (2, 2, 17, 17), 1),
    ],
)
def test_convolutions(device, precision, zero_points, w_shape, groups):
    feeds = operands(zero_points, (1, w_shape[1] * groups, 18, 17), w_shape)
    engine = with_fixed_weights(device, precision, "ConvInteger", feeds, group=groups, pads=[1] * 4)
    x, w = (torch.from_numpy(centred(feeds, name)).double() for name in "xw")
    expected = torch.conv2d(x, w, padding=1, groups=groups)
    np.testing.assert_array_equal(engine.run({"x": feeds["x"]})["y0"], expected.numpy())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_any_inner_size(device, precision):
    def feeds_of(depth):
        return operands(ZERO_POINTS[1], (2, 3, depth), (depth, 5))

    axes = {"x": (2, 3, "k"), "w": "k"}
    model = node_model("MatMulInteger", feeds_of(1), ["i4"], dynamic=axes)
    engine = quenchrt.build(model, precision, device=device)
    for feeds in map(feeds_of, [1, 258, 259, 1000]):
        expected = centred(feeds, "x") @ centred(feeds, "w")
        np.testing.assert_array_equal(engine.run(feeds)["y0"], expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((600,), (600, 3)), ((3, 600), (600,)), ((2, 40001), (40001, 2))]
)
def test_vectors_and_sums_that_wrap(device, x_shape, w_shape):
    feeds = operands(ZERO_POINTS[1], x_shape, w_shape)
    got = with_fixed_weights(device, "fp32", "MatMulInteger", feeds).run({"x": feeds["x"]})
    expected = centred(feeds, "x") @ centred(feeds, "w")
    np.testing.assert_array_equal(got["y0"], expected.astype(np.int32))


@pytest.mark.parametrize(
    ("op_type", "x_shape", "w_shape", "kind"),
    [
        ("MatMulInteger", (8, 1024), (1024, 16), "matmul"),
        ("ConvInteger", (1, 96, 8, 8), (16, 96, 3, 3), "conv"),
    ],
)
def test_each_part_is_one_product(op_type, x_shape, w_shape, kind):
    feeds = operands(ZERO_POINTS[0], x_shape, w_shape)
    steps = with_fixed_weights("cpu", "fp32", op_type, feeds).inspect()["steps"]
    assert [step["kind"] for step in steps].count(kind) == 2
