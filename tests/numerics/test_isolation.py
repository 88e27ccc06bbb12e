"""Rule 5: a value reaches only the outputs that depend on it."""

import numpy as np
import pytest

F = np.float32
NO_DATA = [np.nan, np.inf, -3e38, 1e20]
HEAD_SIZES = [8, 20, 32, 64, 80, 96, 128, 160, 256]
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3}

ATTENTION = """
    (float[2,3,t,{0}] q, float[2,1,s,{0}] k, float[2,1,s,{0}] v, bool[2,1,1,s] keep)
        => (float[2,3,t,{0}] y) {{
        keys = Transpose<perm = [0,1,3,2]>(k)
        dots = MatMul(q, keys)
        scaled = Mul(dots, scale)
        {1}
        p = Softmax(scores)
        is_nan = IsNaN(p)
        weights = Where(is_nan, zero, p)
        rows = Transpose<perm = [0,1,3,2]>(keep)
        values = Where(rows, v, zero)
        y = MatMul(weights, values)
    }}"""
MASKS = [
    "scores = Where(keep, scaled, fill)",
    "masked = Where(keep, dots, fill) scores = Mul(masked, scale)",
    "hide = Not(keep) scores = Where(hide, fill, scaled)",
]


@pytest.mark.parametrize("seed", range(27))
def test_masked_keys_of_shared_heads_may_hold_anything(model, error, seed):
    random = np.random.default_rng(seed)
    size, precision = HEAD_SIZES[seed % 9], list(TOLERANCES)[seed // 9]
    queries, keys = random.choice([1, 5, 33, 129, 301]), random.choice([17, 65, 129, 301])
    attention = model(
        ATTENTION.format(size, random.choice(MASKS)),
        scale=F(size**-0.5),
        fill=F(random.choice([-np.inf, np.finfo(F).min, -1e9, -1e4])),
        zero=F(0),
    )
    q = random.standard_normal((2, 3, queries, size), F)
    k, v = random.standard_normal((2, 2, 1, keys, size), F)
    keep = random.random((2, keys)) < 0.7
    keep[0] = np.arange(keys) < random.integers(1, keys)
    k[:, 0][~keep] = v[:, 0][~keep] = NO_DATA[seed % 4]
    q[1, 1, -1] = np.nan  # The model turns the weights of such a row into zeros.
    feeds = {"q": q, "k": k, "v": v, "keep": keep[:, None, None]}

    y = attention.run(precision, **feeds)

    assert error(y, attention.as_written(**feeds)) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_huge_scores_pick_one_key(model, normal, precision):
    k, v = (np.sign(normal(1, 200, 64)) * 3e4 for _ in range(2))
    attention = model(
        """(float[1,t,64] q, float[1,t,64] k, float[1,t,64] v) => (float[1,t,64] y) {
            keys = Transpose<perm = [0,2,1]>(k) dots = MatMul(q, keys) scores = Mul(dots, scale)
            p = Softmax(scores) y = MatMul(p, v)
        }""",
        scale=F(0.3),
    )

    np.testing.assert_allclose(attention.run(precision, q=k, k=k, v=v), v, 1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("groups", "inputs", "filters", "window"),
    [(8, 4, 4, 3), (4, 24, 8, 3), (3, 5, 7, 1), (16, 1, 2, 3), (2, 40, 64, 1), (32, 1, 1, 5)],
)
def test_a_group_is_deaf_to_its_neighbours(
    model, normal, precision, groups, inputs, filters, window
):
    x = normal(2, groups * inputs, 14, 14)
    x[:, inputs : 2 * inputs] = np.nan
    grouped = model(
        f"""(float[2,c,14,14] x) => (float[2,o,h,w] y) {{
            a = Abs(x) y = Conv<group = {groups}>(a, w)
        }}""",
        w=normal(groups * filters, inputs, window, window) / (window * inputs**0.5),
    )

    np.testing.assert_allclose(grouped.run(precision, x=x), grouped.as_written(x=x), 0, 1e-2)


@pytest.mark.parametrize("value", [*NO_DATA[:2], 1e20, -9999e3])
@pytest.mark.parametrize(
    ("sizes", "window"),
    [((30, 33), (3, 3)), ((6, 7), (3, 3)), ((500,), (3,)), ((4, 9, 9), (3,) * 3)],
)
def test_no_data_pixels_spoil_only_their_windows(model, normal, value, sizes, window):
    x = normal(1, 64, *sizes)
    is_bad = normal(*sizes) > 2.1
    is_bad.flat[is_bad.size // 2] = True
    x[0, 7, is_bad] = value
    axes, pads = ",".join(map(str, sizes)), ",".join("11" * len(sizes))
    graph = f"(float[1,64,{axes}] x) => (float[1,64,{axes}] y) {{y = Conv<pads = [{pads}]>(x, w)}}"
    conv = model(graph, w=normal(64, 64, *window) / 24)

    y, expected = conv.run("fp32", x=x), conv.as_written(x=x)

    is_clean = np.abs(expected).max((0, 1)) < 100
    assert is_clean.any()
    np.testing.assert_allclose(y[..., is_clean], expected[..., is_clean], 0, 1e-4)
    if np.isfinite(value):
        np.testing.assert_allclose(y, expected, 0, 1e-5 * abs(value))


def test_a_window_of_zeros_gives_zero(model, normal):
    x = normal(1, 64, 32, 32) * (normal(32, 32) > 1.8)
    conv = model(
        "(float[1,64,32,32] x) => (float[1,64,30,30] y) {y = Conv(x, w)}", w=normal(64, 64, 3, 3)
    )

    np.testing.assert_array_equal(conv.run("fp32", x=x) == 0, conv.as_written(x=x) == 0)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_select_clears_nan_between_products_of_odd_width(model, normal, error, precision):
    x, is_bad = normal(50, 24), np.zeros((50, 13), bool)
    x[7], is_bad[7] = np.nan, True
    layers = model(
        """(float[n,24] x, bool[n,13] is_bad) => (float[n,16] y) {
            a = MatMul(x, first) b = Where(is_bad, zero, a) y = MatMul(b, second)
        }""",
        first=normal(24, 13),
        second=normal(13, 16),
        zero=F(0),
    )

    y = layers.run(precision, x=x, is_bad=is_bad)

    assert error(y, layers.as_written(x=x, is_bad=is_bad)) < 2e-3
