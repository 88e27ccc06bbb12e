"""Operators at dynamic sizes, against ONNX Runtime.

Each model runs at several shapes: within a profile, and outside it, where nothing is assumed.
"""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

IMAGES = [(2, 4, 9, 7), (1, 4, 6, 12), (3, 4, 13, 5)]
PROFILE = {"x": ((1, 4, 5, 5), (2, 4, 9, 7), (2, 4, 12, 12))}
END = 2**63 - 1


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def case(body, opset=19, **constants):
    return body, opset, constants


def resize(attributes, **constants):
    inputs = "x, , scales" if "scales" in constants else "x, , , sizes"
    return case(f"y = Resize<{attributes}>({inputs})", **constants)


def sliced(start, end, step):
    bounds = {"start": [start] * 2, "end": [end] * 2, "step": [step] * 2}
    return case("y = Slice(x, start, end, axes, step)", axes=[2, -1], **bounds)


def padded(mode):
    return case(f'y = Pad<mode="{mode}">(x, pads)', pads=[0, 0, 2, 3, 0, 1, 4, 0])


def sampled(attributes):
    body = f"grid = Expand(places, shape) y = GridSample<{attributes}>(x, grid)"
    return case(
        f"n = Shape<end=1>(x) shape = Concat<axis=0>(n, rest) {body}",
        20,
        places=weights(3, 5, 2),
        rest=[3, 5, 2],
    )


CASES = {
    "conv_same_upper": case(
        'y = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)', w=weights(6, 4, 4, 3)
    ),
    "conv_same_lower": case(
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,2], group=2>(x, w, b)',
        w=weights(6, 2, 3, 2),
        b=weights(6),
    ),
    "conv_transpose": case(
        "y = ConvTranspose<strides=[2,3], pads=[1,0,2,1], output_padding=[1,2], group=2>(x, w)",
        w=weights(4, 3, 3, 4),
    ),
    "conv_transpose_same": case(
        'y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)', w=weights(4, 3, 3, 4)
    ),
    "max_pool_ceil": case(
        "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    ),
    "max_pool_indices": case(
        "z, i = MaxPool<kernel_shape=[2,3], strides=[2,1]>(x) y = Cast<to=1>(i)"
    ),
    "average_pool": case(
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,2], ceil_mode=1>(x)"
    ),
    "average_pool_with_pads": case(
        """y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1,
            count_include_pad=1>(x)"""
    ),
    "global_pools": case("a = GlobalAveragePool(x) b = GlobalMaxPool(x) y = Add(a, b)"),
    "nearest_doubled": resize('mode="nearest"', scales=[1.0, 1.0, 2.0, 2.0]),
    "nearest_floor": resize(
        'mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
        scales=[1.0, 1.0, 1.5, 0.5],
    ),
    "linear_scaled": resize('mode="linear"', scales=[1.0, 1.0, 2.0, 0.7]),
    "linear_sized": resize('mode="linear", axes=[2,3]', sizes=[8, 11]),
    "linear_corners": resize(
        'mode="linear", axes=[2,3], coordinate_transformation_mode="align_corners"', sizes=[1, 11]
    ),
    "linear_antialias": resize('mode="linear", axes=[2,3], antialias=1', sizes=[3, 4]),
    "cubic": resize('mode="cubic", axes=[2,3]', sizes=[14, 4]),
    "upsample_by_computed_scales": case(
        """shape = Shape(x) have = Cast<to=1>(shape) want = Mul(have, factors)
        scales = Div(want, have) y = Upsample<mode="nearest">(x, scales)""",
        9,
        factors=[1.0, 1.0, 2.0, 3.0],
    ),
    "grid_sample_zeros": sampled('mode="linear"'),
    "grid_sample_border": sampled('mode="nearest", padding_mode="border", align_corners=1'),
    "grid_sample_reflection": sampled('mode="linear", padding_mode="reflection"'),
    "slice_clamped": sliced(1, 8, 1),
    "slice_from_the_end": sliced(-8, END, 2),
    "slice_backwards": sliced(-2, -END, -3),
    "slice_sometimes_empty": sliced(6, -1, 1),
    "pad_reflect": padded("reflect"),
    "pad_edge": padded("edge"),
    "pad_wrap": padded("wrap"),
    "reshape_with_0_and_minus_1": case("y = Reshape(x, shape)", shape=[0, 2, -1, 0]),
    "tile": case("y = Tile(x, repeats)", repeats=[2, 1, 3, 1]),
    "depth_to_space": case('y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    "uneven_split": case("a, y = Split<axis=2, num_outputs=2>(x)"),
    "gather_from_the_end": case("y = Gather<axis=2>(x, at)", at=[[-1, 0], [2, -4]]),
    "sort_and_gather": case("v, i = TopK<axis=2>(x, k) y = GatherElements<axis=2>(x, i)", k=[3]),
    "arg_max": case("i = ArgMax<axis=2>(x) y = Cast<to=1>(i)"),
    "cumulative_sum": case("y = CumSum<exclusive=1, reverse=1>(x, axis)", axis=2),
    "triangle": case("y = Trilu<upper=0>(x, k)", k=1),
    "einsum": case('y = Einsum<equation="bchw,bchv->bwhv">(x, x)'),
    "einsum_with_ellipsis": case('y = Einsum<equation="...ij,...kj,...kl">(x, x, x)'),
    "group_norm": case("y = GroupNormalization<num_groups=2>(x, s, s)", 21, s=weights(4)),
    "old_softmax": case("y = Softmax<axis=2>(x)", 11),
    "range_of_a_size": case(
        """shape = Shape(x) w = Gather(shape, last) steps = Range(w, zero, last)
        ramp = Cast<to=1>(steps) y = Add(x, ramp)""",
        last=-1,
        zero=0,
    ),
    "branch_on_a_size": case(
        """shape = Shape(x) h = Gather(shape, two) tall = Greater(h, eight)
        y = If(tall) <then_branch = t () => (a) { a = Relu(x) },
            else_branch = e () => (b) { b = Neg(x) }>""",
        two=2,
        eight=8,
    ),
    "attention": case("y = Attention<is_causal=1>(x, x, x)", 23),
    "softplus_of_extremes": case("z = Mul(x, huge) y = Softplus(z)", huge=200.0),
    "log_sum_exp_of_extremes": case(
        "z = Mul(x, huge) y = ReduceLogSumExp(z, axes)", huge=200.0, axes=[2]
    ),
}


def to_model(body, opset, constants):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g (float[n,4,h,w] x) => (y) {{ {body} }}'
    )
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model.SerializeToString()


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, device):
    model = to_model(*CASES[name])
    engine = quenchrt.build(model, "fp32", PROFILE, device, effort=0)
    session = onnxruntime.InferenceSession(model)
    for shape in IMAGES:
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        (expected,) = session.run(None, feeds)
        np.testing.assert_allclose(engine.run(feeds)["y"], expected, 1e-4, 1e-4, strict=True)


def test_a_long_signal_is_resized_without_overflow(device):
    body = """y = Resize<axes=[3], nearest_mode="floor",
        coordinate_transformation_mode="asymmetric">(x, , , sizes)"""
    engine = quenchrt.build(to_model(body, 19, {"sizes": [70001]}), device=device, effort=0)
    for length in 128, 50003:
        x = np.arange(4 * length, dtype=np.float32).reshape(1, 4, 1, length)
        expected = x[..., np.arange(70001) * length // 70001]
        np.testing.assert_array_equal(engine.run({"x": x})["y"], expected)


def test_random_numbers_have_the_right_distributions(device):
    body = """a = RandomNormalLike<mean=3.0, scale=2.0>(x) b = RandomUniformLike<low=-1.0>(x)
        c = RandomUniformLike<low=-1.0>(x) y = Concat<axis=0>(a, b, c)"""
    engine = quenchrt.build(to_model(body, 19, {}), "fp32", device=device)
    normal, uniform, other = engine.run({"x": np.zeros((1, 4, 100, 100), np.float32)})["y"]
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    assert (uniform.mean(), uniform.std()) == pytest.approx((0, 3**-0.5), abs=0.02)
    assert abs(uniform).max() <= 1
    assert abs((uniform * other).mean()) < 0.01
