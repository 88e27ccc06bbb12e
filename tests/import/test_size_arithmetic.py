"""Arithmetic on sizes gives its declared type's answer, whatever was known when building."""

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt

LENGTHS = [*range(1, 130), 170, 410, 1000]
PROFILES = [None, {"x": ((1,), (50,), (1000,))}, {"x": (100,)}]


def prefix(formula, **constants):
    """The first k elements, where the formula gives `real` from the length `f`."""
    body = f"""n = Shape(x) f = Cast<to=1>(n) {formula} k = Cast<to=7>(real)
        y = Slice(x, zero, k)"""
    return to_model(f"(float[n] x) => (y) {{ {body} }}", zero=[0], **constants)


@pytest.mark.parametrize("factor", [0.3, 0.7, 0.1, 1 / 3, 1 / 41, 0.53, 0.5])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_a_scaled_length_is_rounded_as_float32_rounds_it(factor, rounding, device):
    model = prefix(f"p = Mul(f, r) real = {rounding}(p)", r=factor)
    for shapes in PROFILES:
        engine = quenchrt.build(model, shapes=shapes, device=device, effort=0)
        check_runs(engine, model, [{"x": normal(n)} for n in LENGTHS], 0)


@pytest.mark.parametrize(
    "formula",
    [
        "q = Div(f, a) real = Mul(q, a)",
        "q = Div(one, f) real = Mul(q, f)",
        "q = Div(f, a) s = Add(q, one) real = Ceil(s)",
        "q = Div(f, a) real = Sub(one, q)",
        "s = Add(f, vast) real = Sub(s, vast)",
    ],
)
def test_float_arithmetic_is_not_regrouped(formula, device):
    model = prefix(formula, a=41.0, one=1.0, vast=2.0**25)
    for shapes in PROFILES:
        engine = quenchrt.build(model, shapes=shapes, device=device, effort=0)
        check_runs(engine, model, [{"x": normal(n)} for n in LENGTHS], 0)


@pytest.mark.parametrize(
    "formula",
    [
        "p = Mul(f, half) real = Floor(p)",
        "real = Mul(f, two)",
        "real = Div(f, two)",
        "q = Div(f, three) real = Ceil(q)",
        "real = Mul(f, most)",
    ],
)
def test_common_formulas_stay_symbolic(formula, tmp_path):
    model = prefix(formula, half=0.5, two=2.0, three=3.0, most=0.7)
    for shapes in PROFILES:
        quenchrt.build(model, shapes=shapes, device="cpu", dump=tmp_path)
    assert not list(tmp_path.rglob("*script*"))


def test_a_length_beyond_24_bits_is_rounded():
    model = to_model(
        "(bool[n] x) => (y) { n = Shape(x) f = Cast<to=1>(n) y = Cast<to=7>(f) }",
    )
    runs = [{"x": np.zeros(n, bool)} for n in (5, 2**24 + 1, 2**24 + 3)]
    check_runs(quenchrt.build(model, device="cpu"), model, runs, 0)


@pytest.mark.parametrize(("code", "factor"), [(6, np.int32(30_000_001)), (7, np.int64(2**58 + 1))])
@pytest.mark.parametrize(
    "source", ["v = Shape(x)", "n = Size(x) v = Range(zero, n, one)"], ids=["size", "range"]
)
def test_integers_wrap(code, factor, source, device):
    body = f"""{source} narrow = Cast<to={code}>(v) product = Mul(narrow, factor)
        rest = Mod(product, seven) y = Gather(table, rest) z = Div(product, seven)"""
    model = to_model(
        f"(float[n] x) => (y, z) {{ {body} }}",
        zero=0,
        one=1,
        factor=factor,
        seven=factor.dtype.type(7),
        table=np.arange(7),
    )
    for shapes in PROFILES:
        engine = quenchrt.build(model, shapes=shapes, device=device, effort=0)
        check_runs(engine, model, [{"x": normal(n)} for n in (3, 71, 72, 100, 900)], 0)
