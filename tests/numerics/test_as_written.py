"""Rule 2: what feeds a decision is computed as written."""

import numpy as np
import pytest

F = np.float32
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
DECISIONS = {
    "Floor(v)": np.floor,
    "Ceil(v)": np.ceil,
    "Round(v)": np.round,
    "Cast<to = 6>(v)": np.trunc,
    "GreaterOrEqual(v, bar)": lambda v: v >= 3,
    "Equal(v, bar)": lambda v: v == 3,
}


@pytest.mark.parametrize("seed", range(24))
def test_arithmetic_ahead_of_a_decision_rounds_as_numpy_does(model, seed):
    random = np.random.default_rng(seed)
    dtype, name = (np.float16, "float16") if seed % 5 == 4 else (F, "float")
    decision = list(DECISIONS)[seed % len(DECISIONS)]
    steps = random.choice(list(ARITHMETIC), random.integers(2, 5))
    constants = [random.uniform(0.5, 7, random.choice([1, 96])).astype(dtype) for _ in steps]
    # Undoing the steps puts every result within a rounding of where the decision changes.
    x = random.integers(1, 6, (64, 96)) + (0.5 if decision == "Round(v)" else 0.0)
    undo = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul"}
    for step, constant in zip(steps[::-1], constants[::-1], strict=True):
        x = ARITHMETIC[undo[step]](x, constant)
    v = x = x.astype(dtype)
    lines = []
    for i, (step, constant) in enumerate(zip(steps, constants, strict=True)):
        lines.append(f"v{i + 1} = {step}(v{i}, c{i})")
        v = ARITHMETIC[step](v, constant)
    chain = model(
        f"""({name}[b,96] v0) => (float[b,96] y) {{
            {" ".join(lines)} v = Identity(v{len(steps)}) d = {decision} y = Cast<to = 1>(d)
        }}""",
        bar=dtype(3),
        **{f"c{i}": constant for i, constant in enumerate(constants)},
    )

    y = chain.run(random.choice(["tf32", "fp16", "bf16"]), v0=x)

    np.testing.assert_array_equal(y, DECISIONS[decision](v))


@pytest.mark.parametrize("divisor", [2, 22, 41, 255, 2**20 - 2, 2**20 + 1])
def test_a_division_by_a_whole_constant_rounds_as_numpy_does(model, divisor):
    multiples = np.arange(-512, 512, dtype=F) * F(divisor)
    x = np.stack([np.nextafter(multiples, -np.inf), multiples, np.nextafter(multiples, np.inf)])
    x[:, 512] = -np.inf, 0, np.inf
    quotient = model(
        "(float[3,1024] x) => (float[3,1024] y) { q = Div(x, d) y = Floor(q) }", d=F(divisor)
    )

    np.testing.assert_array_equal(quotient.run("fp16", x=x), np.floor(x / F(divisor)))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("divisor", ["ReduceMax(x, one)", "ReduceL2(first, one)"])
def test_a_value_over_itself_is_one(model, precision, divisor):
    x = np.arange(1, 1001, dtype=F)[:, None] * np.array([1, 0.5, 0.25], F)
    scaled = model(
        f"""(float[b,3] x) => (uint8[b,3] y) {{
            first = Slice(x, zero, one, one) d = {divisor} q = Div(x, d) p = Mul(q, full)
            y = Cast<to = 2>(p)
        }}""",
        zero=[0],
        one=[1],
        full=F(255),
    )

    assert (scaled.run(precision, x=x) == [255, 127, 63]).all()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("side", [3, 7, 11])
def test_a_scale_ahead_of_a_comparison_stays_out_of_the_weights(model, normal, precision, side):
    x = (normal(1, 1, 40, 40) > -2.3).astype(F)
    erosion = model(
        """(float[1,1,40,40] x) => (bool[1,1,h,w] y) {
            s = Conv(x, ones) d = Div(s, count) y = GreaterOrEqual(d, one)
        }""",
        ones=np.ones((1, 1, side, side), F),
        count=F(side * side),
        one=F(1),
    )

    expected = erosion.as_written(x=x)
    assert expected.any()
    np.testing.assert_array_equal(erosion.run(precision, x=x), expected)
