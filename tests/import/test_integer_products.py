"""MatMulInteger and ConvInteger are exact, on the integer kernels and on those for floats."""

import numpy as np
import onnx
import onnxruntime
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


def any_codes(dtype, *shape):
    """Bell-shaped, as trained weights are, with both extremes."""
    limits = np.iinfo(dtype)
    middle = (limits.min + limits.max + 1) / 2
    codes = np.random.default_rng(shape).normal(middle, 40, shape).round()
    return np.clip(codes, limits.min, limits.max).astype(dtype)


def integer_steps(engine, feeds):
    return [step["kind"] for step in engine.profile(feeds) if step["precision"] == "int8"]


@pytest.mark.parametrize("constants", [["w", "x_zero", "w_zero"], ["w", "w_zero"], ["w"]])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_any_zero_points_reach_the_integer_kernels(
    device, kind, w_type, x_type, per_channel, constants
):
    is_conv = kind == "conv"
    feeds = {
        "x": any_codes(x_type, *((2, 19, 9, 8) if is_conv else (2, 7, 171))),
        "w": any_codes(w_type, *((21, 19, 3, 3) if is_conv else (171, 21))),
        "x_zero": np.asarray(x_type(101)),
        "w_zero": any_codes(w_type, 21) if per_channel else np.asarray(w_type(119)),
    }
    if is_conv:
        window = {"pads": [1, 0, 2, 1], "strides": [2, 1]}
        model = node_model("ConvInteger", feeds, ["i4"], constants=constants, **window)
        x = torch.nn.functional.pad(torch.from_numpy(centred(feeds, "x")), (0, 1, 1, 2))
        w = torch.from_numpy(feeds["w"].astype(np.int64) - feeds["w_zero"].reshape(-1, 1, 1, 1))
        expected = torch.conv2d(x.double(), w.double(), stride=(2, 1)).numpy()
    else:
        model = node_model("MatMulInteger", feeds, ["i4"], constants=constants)
        expected = centred(feeds, "x") @ centred(feeds, "w")
    engine = quenchrt.build(model, "fp16" if per_channel else "tf32", device=device)
    inputs = {name: array for name, array in feeds.items() if name not in constants}
    np.testing.assert_array_equal(engine.run(inputs)["y0"], expected)
    assert integer_steps(engine, inputs) == [kind]


def test_a_zero_point_for_each_row(device):
    feeds = {
        "x": any_codes(np.uint8, 9, 50),
        "w": any_codes(np.uint8, 50, 12),
        "x_zero": any_codes(np.uint8, 9),
        "w_zero": any_codes(np.uint8, 12),
    }
    model = node_model("MatMulInteger", feeds, ["i4"], constants=["w", "w_zero"])
    engine = quenchrt.build(model, device=device)
    inputs = {name: feeds[name] for name in ("x", "x_zero")}
    x = feeds["x"].astype(np.int64) - feeds["x_zero"][:, None]
    np.testing.assert_array_equal(engine.run(inputs)["y0"], x @ centred(feeds, "w"))
    assert integer_steps(engine, inputs) == ["matmul"]


@pytest.mark.parametrize(
    ("op_type", "x_shape", "w_shape", "kind"),
    [
        ("MatMulInteger", (150, 2048), (2048, 300), "matmul"),
        ("ConvInteger", (1, 192, 8, 8), (16, 192, 3, 3), "conv"),
    ],
)
def test_only_heavy_weights_are_cut_into_parts(device, op_type, x_shape, w_shape, kind):
    feeds = operands(ZERO_POINTS[0], x_shape, w_shape)
    inputs = {"x": feeds["x"]}
    assert integer_steps(with_fixed_weights(device, "fp32", op_type, feeds), inputs) == [kind] * 4

    feeds["w"] = any_codes(np.int8, *w_shape)
    engine = with_fixed_weights(device, "fp32", op_type, feeds)
    assert integer_steps(engine, inputs) == [kind]
    x, w = (torch.from_numpy(centred(feeds, name)).double() for name in "xw")
    expected = torch.conv2d(x, w) if kind == "conv" else x @ w
    np.testing.assert_array_equal(engine.run(inputs)["y0"], expected.numpy())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [("MatMulInteger", (30, 40)), ("ConvInteger<pads = [1,1,1,1]>", (8, 16, 3, 3))],
)
def test_a_dynamically_quantized_layer(device, precision, layer, shape):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 19]>
        g (float[n,16,5,30] x) => (float[n,a,b,c] y)
        <uint8 w_zero = {{120}}, float w_scale = {{0.01}}> {{
            codes, x_scale, x_zero = DynamicQuantizeLinear(x)
            sums = {layer}(codes, w, x_zero, w_zero)
            floats = Cast<to = 1>(sums)
            scale = Mul(x_scale, w_scale)
            y = Mul(floats, scale)
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(any_codes(np.uint8, *shape), "w"))
    engine = quenchrt.build(model.SerializeToString(), precision, device=device)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for batch in (1, 3):
        inputs = {"x": np.random.default_rng(0).normal(1, 2, (batch, 16, 5, 30)).astype("f4")}
        np.testing.assert_allclose(engine.run(inputs)["y"], session.run(None, inputs)[0], 1e-6)
    assert len(integer_steps(engine, inputs)) == 1


@pytest.mark.parametrize("largest", [64, 65])
@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
def test_pairs_of_products_never_saturate(device, x_type, largest):
    x = np.full((7, 40), np.iinfo(x_type).max, x_type)
    w = np.tile(np.int8([largest, -largest]), (40, 9))
    model = node_model("MatMulInteger", {"x": x, "w": w}, ["i4"], constants=["w"])
    got = quenchrt.build(model, device=device).run({"x": x})["y0"]
    np.testing.assert_array_equal(got, x.astype(np.int64) @ w)


def test_a_refit_to_heavier_weights_stays_exact(device):
    feeds = operands(ZERO_POINTS[0], (7, 1000), (1000, 18))
    engine = with_fixed_weights(device, "fp32", "MatMulInteger", feeds | {"w": feeds["w"] - 120})
    engine.refit({"w": feeds["w"]})
    expected = centred(feeds, "x") @ centred(feeds, "w")
    np.testing.assert_array_equal(engine.run({"x": feeds["x"]})["y0"], expected)
