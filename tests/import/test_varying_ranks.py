"""Inner ranks that a size or a count decides, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt

CONSTANTS = {
    "zero": 0,
    "first": [0],
    "second": [1],
    "flat": [-1],
    "table": [-1, 4],
    "naught": 0.0,
    "w": normal(4, 4) / 2,
}
ALL_SIZES = [normal(b, t, 4) for b, t in itertools.product((3, 1), (5, 1))]
PROFILES = [None, {"x": ((1, 1, 4), (1, 5, 4), (4, 9, 4))}, {"x": (2, 2, 4)}]


def rows_with_matches(count):
    signs = np.where(np.arange(6) < count, 1, -1).astype(np.float32)[:, None]
    return signs * abs(normal(6, 4))


@pytest.mark.parametrize(
    "body",
    [
        "s = Squeeze(x) y = Reshape(s, table)",
        "s = Squeeze(x) p = MatMul(s, w) t = Tanh(p) y = Reshape(t, flat)",
        "s = Squeeze(x) m = Softmax<axis=0>(s) y = Reshape(m, table)",
        "m = ReduceMean(x, second) s = Squeeze(m) u = Sin(s) v = Mul(u, s) y = Add(m, v)",
        "s = Squeeze(x) y = Shape(s)",
        "s = Squeeze(x) n = Shape(s) c = ConstantOfShape(n) z = Add(c, s) y = Reshape(z, flat)",
        "s = Squeeze(x) g = Gather(s, zero) y = ReduceSum<keepdims=0>(g)",
        "s = Squeeze(x) v, i = TopK(s, second) u = Unsqueeze(i, first) y = Flatten(u)",
        """s = Squeeze(x) t = ReduceSum<keepdims=0>(x) c = Greater(t, naught) z = If(c) <
            then_branch = t () => (a) { a = MatMul(s, w) },
            else_branch = e () => (b) { b = Neg(s) }>
        y = Reshape(z, flat)""",
    ],
)
def test_a_squeeze_without_axes(body, device):
    model = to_model(f"(float[b,t,4] x) => (y) {{ {body} }}", **CONSTANTS)
    for shapes in PROFILES:
        engine = quenchrt.build(model, "fp32", shapes, device, effort=0)
        check_runs(engine, model, [{"x": x} for x in ALL_SIZES])


def test_nothing_is_compiled_inside_a_profile(capfd):
    model = to_model("(float[b,t,4] x) => (y) { s = Squeeze(x) y = Reshape(s, flat) }", flat=[-1])
    engine = quenchrt.build(model, shapes=PROFILES[1], device="cpu")
    check_runs(engine, model, [{"x": x} for x in ALL_SIZES])
    assert "kernels for all shapes" not in capfd.readouterr().err


def test_many_axes_may_be_squeezed(device):
    model = to_model(
        "(float[a,b,c,d,e,f] x) => (y) { s = Squeeze(x) t = Transpose(s) y = Reshape(t, flat) }",
        flat=[-1],
    )
    shapes = [(2, 3, 2, 2, 3, 2), (1, 3, 1, 2, 1, 4), (1,) * 6, (5, 1, 1, 1, 1, 1)]
    engine = quenchrt.build(model, device=device, effort=0)
    check_runs(engine, model, [{"x": normal(*shape)} for shape in shapes])


def test_the_rank_of_an_output_is_fixed(device):
    model = to_model("(float[b,1,4] x) => (y) { s = Squeeze(x) y = Relu(s) }")
    engine = quenchrt.build(model, device=device, effort=0)
    check_runs(engine, model, [{"x": normal(3, 1, 4)}])
    with pytest.raises(quenchrt.Error, match='rank of output "y" from 2 to 1'):
        engine.run({"x": normal(1, 1, 4)})


def test_a_case_that_the_model_cannot_take_is_refused(device):
    body = "s = Squeeze(x) t = Transpose<perm=[1,0]>(s) y = Reshape(t, flat)"
    model = to_model(f"(float[b,4] x) => (y) {{ {body} }}", flat=[-1])
    engine = quenchrt.build(model, device=device, effort=0)
    check_runs(engine, model, [{"x": normal(3, 4)}])
    with pytest.raises(quenchrt.Error, match="at Transpose"):
        engine.run({"x": normal(1, 4)})


SELECT = """column = Gather<axis=1>(x, zero) wanted = Greater(column, naught)
    rows = Compress<axis=0>(x, wanted) count = Shape<end=1>(rows) lone = Equal(count, second)"""


@pytest.mark.parametrize(
    "body",
    [
        "s = Squeeze(rows)",
        "found = NonZero(wanted) at = Squeeze(found) s = Gather(x, at)",
        """s = If(lone) <then_branch = t () => (a) { a = Squeeze(rows, first) },
            else_branch = e () => (b) { b = Identity(rows) }>""",
        """s = If(lone) <then_branch = t () => (a) { a = ReduceMax<keepdims=0>(x, first) },
            else_branch = e () => (b) { other = Not(wanted) rest = Compress<axis=0>(x, other)
                b = Squeeze(rest) }>""",
    ],
)
def test_a_rank_that_a_count_chooses(body, device):
    model = to_model(
        f"""(float[6,4] x) => (y, shape) {{ {SELECT} {body}
            shape = Shape(s) p = Sin(s) y = Reshape(p, flat) }}""",
        **CONSTANTS,
    )
    engine = quenchrt.build(model, "fp32", device=device, effort=0)
    check_runs(engine, model, [{"x": rows_with_matches(count)} for count in (3, 1, 5, 0, 6, 1)])


def test_a_long_chain_of_branches_that_differ_in_rank(device):
    link = """at{i} = Constant<value_int={i}>() c{i} = Gather(flags, at{i}) x{j} = If(c{i}) <
        then_branch = t () => (a{i}) {{ s{i} = Sin(x{i}) a{i} = Reshape(s{i}, flat) }},
        else_branch = e () => (b{i}) {{ b{i} = CumSum(x{i}, zero) }}>"""
    links = " ".join(link.format(i=i, j=i + 1) for i in range(24))
    model = to_model(
        f"(float[2,4] x0, bool[24] flags) => (y) {{ {links} y = Reshape(x24, flat) }}", **CONSTANTS
    )
    runs = [{"x0": normal(2, 4), "flags": np.arange(24) % 7 == step} for step in (0, 3, 9)]
    check_runs(quenchrt.build(model, "fp32", device=device, effort=0), model, runs, 1e-2)


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("naught", "next = Add(s, x)"),
        ("x", "next = ReduceSum<keepdims=0>(s)"),
        ("x", "t = Sin(s) next = Unsqueeze(t, first)"),
        ("x", "t = Reshape(s, table) m = Slice(t, first, second) u = Cos(m) next = Squeeze(u)"),
        ("x", "t = Reshape(s, table) u = MatMul(t, w) next = Squeeze(u)"),
    ],
)
@pytest.mark.parametrize("trips", ["k", "three"])
def test_trips_that_change_a_rank(start, step, trips, device):
    model = to_model(
        f"""(float[b,4] x, int64 k) => (y, shape) {{
            last = Loop({trips}, , {start}) <body = b (int64 i, bool c, s) => (d, next) {{
                d = Identity(c) {step} }}>
            shape = Shape(last) y = Reshape(last, flat) }}""",
        three=3,
        **CONSTANTS,
    )
    runs = [{"x": normal(b, 4), "k": k} for b in (3, 1) for k in (2, 0, 1, 5)]
    check_runs(quenchrt.build(model, "fp32", device=device, effort=0), model, runs)


@pytest.mark.parametrize("trips", ["k", "three"])
def test_a_loop_stacks_what_it_squeezes(trips, device):
    model = to_model(
        f"""(float[b,4] x, int64 k) => (y) {{
            last, all = Loop({trips}, , x) <body = b (int64 i, bool c, s) => (d, next, layer) {{
                d = Identity(c) next = Sin(s) layer = Squeeze(next) }}>
            turned = Transpose(all) y = Reshape(turned, flat) }}""",
        three=3,
        **CONSTANTS,
    )
    runs = [{"x": normal(b, 4), "k": k} for b in (3, 1) for k in (2, 1, 20)]
    check_runs(quenchrt.build(model, "fp32", device=device, effort=0), model, runs)
