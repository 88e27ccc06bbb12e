"""Rule 6: half never holds what it cannot."""

from itertools import product

import numpy as np
import pytest

F = np.float32

OUT_OF_RANGE = {
    "square": "big = Mul(x, thousand) v = Mul(big, big)",
    "power": "big = Mul(x, thousand) v = Pow(big, three)",
    "exponential": "big = Mul(x, ten) v = Exp(big)",
    "small exponential": "low = Sub(x, thirty) v = Exp(low)",
    "large constant": "v = Mul(x, billion)",
    "small constant": "v = Div(x, billion)",
    "integers": "big = Mul(x, billion) whole = Cast<to = 7>(big) v = Cast<to = 1>(whole)",
    "running sum": "big = Mul(x, thousand) more = Mul(big, ten) v = CumSum(more, last)",
}
READERS = {
    "product": "p = MatMul(v, w)",
    "two products": "a = MatMul(v, w) t = Transpose<perm = [0,2,1]>(a) p = MatMul(t, w)",
    "convolution": "p = Conv(v, f)",
}


# The rules do not follow a sum beyond the product that reads it.
CASES = [case for case in product(OUT_OF_RANGE, READERS) if case != ("running sum", "two products")]


@pytest.mark.parametrize(("source", "reader"), CASES)
def test_products_do_not_round_wide_values_to_half(model, normal, source, reader):
    x = np.abs(normal(2, 64, 64)) + F(0.1)
    logarithms = model(
        f"""(float[2,64,64] x) => (float[2,64,n] y) {{
            {OUT_OF_RANGE[source]} {READERS[reader]} y = Log(p)
        }}""",
        w=np.abs(normal(64, 64)) / 64,
        f=np.abs(normal(64, 64, 3)) / 192,
        three=F(3),
        ten=F(10),
        thirty=F(30),
        thousand=F(1000),
        billion=F(1e9),
        last=-1,
    )

    np.testing.assert_allclose(logarithms.run("fp16", x=x), logarithms.as_written(x=x), 0, 5e-3)


@pytest.mark.parametrize(
    "activation", ["Elu", "Selu", "Celu", "Softplus", "Mish", "LeakyRelu", "HardSwish"]
)
def test_ordinary_activations_leave_their_readers_in_half(model, normal, activation):
    engine = model(
        f"""(float[64,64] x) => (float[64,64] y) {{
            a = MatMul(x, w) b = {activation}(a) y = MatMul(b, w)
        }}""",
        w=normal(64, 64) / 8,
    ).build("fp16")

    steps = engine.profile({"x": normal(64, 64)})

    assert [step["precision"] for step in steps if step["kind"] == "matmul"] == ["fp16"] * 2


def test_a_result_that_is_kept_in_float32_reaches_the_next_product_whole(model, normal, error):
    x = normal(1, 32, 12, 12) * 3000
    layers = model(
        """(float[1,32,12,12] x) => (float[1,32,8,8] y) {
            [grow] a = Conv(x, large) y = Conv(a, small)
        }""",
        large=normal(32, 32, 3, 3) * 10,
        small=normal(32, 32, 3, 3) / 1000,
    )

    y = layers.build("fp16", node_precisions={"grow": "tf32"}).run({"x": x})["y"]

    assert error(y, layers.as_written(x=x)) < 2e-3


def test_sums_that_are_stored_in_float32_pass_through_no_half_temporary(model, normal, error):
    x = normal(4, 64, 20, 20) * 3000
    conv = model(
        "(float[4,64,20,20] x) => (float[4,64,18,18] y) {a = Conv(x, w) y = Abs(a)}",
        w=normal(64, 64, 3, 3) * 10,
    )

    assert error(conv.run("fp16", x=x), conv.as_written(x=x)) < 2e-3


def test_a_wide_value_stays_wide_in_a_later_segment(model, normal):
    x = (np.abs(normal(40, 64)) + 1) * 1000
    selected = model(
        """(float[40,64] x, bool[40] wanted) => (float[k,64] y) {
            power = Mul(x, x) total = ReduceSum<keepdims = 0>(power, one)
            loud = Greater(total, zero) rows = And(wanted, loud)
            some = Compress<axis = 0>(power, rows) p = MatMul(some, w) y = Log(p)
        }""",
        w=np.abs(normal(64, 64)),
        zero=F(0),
        one=[1],
    )
    feeds = {"x": x, "wanted": normal(40) > 0}

    np.testing.assert_allclose(selected.run("fp16", **feeds), selected.as_written(**feeds), 1e-3)


LEAST = np.finfo(F).min
# Each gives a bias of [2,1,1,48], dear enough to be stored. Two heads read it.
STORED_MASKS = {
    "product": "c = Sub(one, keep) m = Mul(c, least)",
    "select": "c = Less(keep, one) m = Where(c, least, zero)",
    "input": "m = Identity(given)",
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("mask", STORED_MASKS)
def test_a_stored_mask_keeps_the_least_float(model, normal, error, mask, precision):
    attention = model(
        f"""(float[2,2,3,16] q, float[2,2,16,48] k, float[2,2,48,16] v, float[2,1,1,48] keep,
            float[2,1,1,48] given, float[2,1,1,48] prior) => (float[2,2,3,16] y) {{
            {STORED_MASKS[mask]}
            gate = Tanh(prior) bias = Add(m, gate)
            dots = MatMul(q, k) scores = Add(dots, bias) p = Softmax(scores) y = MatMul(p, v)
        }}""",
        one=F(1),
        zero=F(0),
        least=LEAST,
    )
    keep = np.zeros((2, 1, 1, 48), F)  # The second item is wholly masked.
    keep[0, ..., :30] = 1
    feeds = {"q": normal(2, 2, 3, 16) / 4, "k": normal(2, 2, 16, 48), "v": normal(2, 2, 48, 16)}
    feeds |= {"keep": keep, "given": (1 - keep) * LEAST, "prior": normal(2, 1, 1, 48)}

    y = attention.run(precision, **feeds)

    assert error(y, attention.as_written(**feeds)) < 1e-2


def test_bf16_keeps_the_least_float_ahead_of_a_softmax(model, normal):
    softmax = model(
        """(float[4,32] x, float[32,32] w, bool[4,32] hide) => (float[32,4] y) {
            p = MatMul(x, w) masked = Where(hide, least, p) flipped = Transpose(masked)
            y = Softmax<axis = 0>(flipped)
        }""",
        least=LEAST,
    )
    hide = np.ones((4, 32), bool)

    y = softmax.run("bf16", x=normal(4, 32), w=normal(32, 32), hide=hide)

    np.testing.assert_allclose(y, 1 / 32, rtol=1e-2)
