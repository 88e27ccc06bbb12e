"""Rule 3: no rewrite loses digits that the written form keeps."""

import numpy as np
import pytest

F = np.float32


def standardised(x, axes, epsilon):
    centred = np.float64(x) - np.float64(x).mean(axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize(
    ("first", "a", "second", "b", "x"),
    [
        ("Sub", [1.7e9, 4.5e6], "Add", [30, 0.1], [1.7e9, 4.5e6]),
        ("Add", [1e-3, 0.1], "Add", [-1e6, 1e8], [1e6, -1e8]),
        ("Mul", [1e-30, 2e-30], "Mul", [1e-20, 3e-20], [1e35, 1e36]),
        ("Mul", [1e30, 2e30], "Div", [1e-20, 3e-20], [1e-35, 1e-36]),
        ("Div", [1e-39, 3e38], "Mul", [1, 2], [1e-37, 1e38]),
    ],
)
def test_extreme_constants_stay_apart(model, first, a, second, b, x):
    chain = model(
        f"(float[n,2] x) => (float[n,2] y) {{s = {first}(x, a) y = {second}(s, b)}}",
        a=F(a),
        b=F(b),
    )
    x = np.tile(F(x), (5, 1))

    np.testing.assert_allclose(chain.run("tf32", x=x), chain.as_written(x=x), 1e-6)


@pytest.mark.parametrize(
    "layer", ["MatMul(x, w)", "MatMul(n, w)", "Conv(x, f)", "Conv<group = 64>(x, d)"]
)
@pytest.mark.parametrize("smallest", [1e-4, 1e-7, 1e-12])
def test_small_channel_scales_keep_their_digits(model, normal, error, layer, smallest):
    axis = -1 if "MatMul" in layer else 1
    scales = np.geomspace(1, smallest, 64).astype(F).reshape((64,) if axis < 0 else (64, 1, 1))
    scaled = model(
        f"""(float[1,64,9,64] x) => (float[1,64,h,c] y) {{
            p = MatMul(x, w) n = LayerNormalization(p, gain) a = {layer} y = Mul(a, scales)
        }}""",
        w=normal(64, 64) / 8,
        f=normal(64, 64, 3, 3) / 24,
        d=normal(64, 1, 3, 3) / 3,
        gain=np.ones(64, F),
        scales=scales,
    )
    x = normal(1, 64, 9, 64)

    assert error(scaled.run("fp16", x=x) / scales, scaled.as_written(x=x) / scales) < 2e-3


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float16, "tf32"), (F, "fp16")], ids=["half file", "float file"]
)
@pytest.mark.parametrize(("rows", "width"), [(2, 768), (130, 96), (700, 304), (5000, 128)])
def test_a_norm_ahead_of_a_product_ignores_the_mean(
    model, normal, error, dtype, precision, rows, width
):
    gain, shift = (1 + normal(width) / 5).astype(dtype), normal(width).astype(dtype)
    w = (normal(width, 256) / width**0.5).astype(dtype)
    name = "float" if dtype == F else "float16"
    engine = model(
        f"""({name}[{rows},{width}] x) => ({name}[{rows},256] y) {{
            a = Abs(x) n = LayerNormalization<epsilon = 1e-12>(a, gain, shift) y = MatMul(n, w)
        }}""",
        gain=gain,
        shift=shift,
        w=w,
    ).build(precision)

    for mean, deviation in (8, 1), (20, 1), (100, 1), (1000, 1), (3.1, 0), (30000, 0):
        x = np.abs(mean + deviation * normal(rows, width)).astype(np.float16).astype(dtype)
        expected = (standardised(x, 1, 1e-12) * gain + shift) @ np.float64(w)
        assert error(engine.run({"x": x})["y"], expected) < 2e-3, (mean, deviation)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2)])
@pytest.mark.parametrize(("mean", "outlier"), [(1e4, 0), (0, 1e5)])
def test_the_variance_of_a_long_row_does_not_cancel(model, normal, precision, axes, mean, outlier):
    x = mean + normal(*((1, 3, 50001) if axes == (2,) else (1, 50001, 8)))
    x[0, 0, 0] += outlier
    variance = model(
        """(float[1,a,b] x) => (float[1,c,d] y) {
            m = ReduceMean(x, axes) d = Sub(x, m) s = Mul(d, d) y = ReduceMean(s, axes)
        }""",
        axes=axes,
    )

    expected = np.float64(x).var(axes, keepdims=True)
    np.testing.assert_allclose(variance.run(precision, x=x), expected, 1e-4 if mean else 1e-5)


@pytest.mark.parametrize("function", ["Tanh", "Erf"])
def test_small_arguments_keep_their_digits_on_the_way_to_half(model, normal, error, function):
    x = normal(32, 64) * F(1e-7)
    amplified = model(
        f"""(float[b,64] x) => (float16[b,64] y) {{
            t = {function}(x) s = Mul(t, gain) y = Cast<to = 10>(s)
        }}""",
        gain=F(1e7),
    )

    assert error(amplified.run("fp16", x=x), amplified.as_written(x=x)) < 1e-3


def test_subnormal_numbers_can_be_normalised(model, error):
    x = np.linspace(-96, -92, 40, dtype=F).reshape(5, 8)
    shares = model(
        "(float[b,8] x) => (float[b,8] y) {e = Exp(x) s = ReduceSum(e, one) y = Div(e, s)}",
        one=[1],
    )

    powers = np.exp(np.float64(x))
    assert error(shares.run("fp32", x=x), powers / powers.sum(1, keepdims=True)) < 1e-3


def test_columns_of_a_window_may_cancel(model, error):
    """Few filters over a large image run by columns on a GPU. Each column's sum overflows FP16."""
    w = np.zeros((1, 32, 5, 5), F)
    w[..., 0], w[..., 4] = 1, -1
    x = np.broadcast_to(np.arange(1000, 1300, dtype=F), (1, 32, 300, 300)).copy()
    slope = model("(float[1,32,h,w] x) => (float[1,1,a,b] y) {y = Conv(x, w)}", w=w)

    assert error(slope.run("fp16", x=x), np.full((1, 1, 296, 296), -4 * 32 * 5)) < 1e-3


def test_mish_keeps_its_digits_in_both_tails(model):
    x = np.append(np.linspace(-16, 16, 1021, dtype=F), F([3e38, np.inf, np.nan]))
    mish = model("(float[1024] x) => (float[1024] y) { y = Mish(x) }")

    expected = x * np.tanh(np.log1p(np.exp(np.minimum(np.float64(x), 50))))
    np.testing.assert_allclose(mish.run("fp32", x=x), expected, rtol=2e-6)
