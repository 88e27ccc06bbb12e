"""Large ordinary models, whose cost must grow no faster than they do."""

import re

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt

END = [2**63 - 1]
CONVOLUTION = "c{i} = Conv<dilations=[{d}]>(x{i}, w) t{i} = Tanh(c{i})"
RESIDUAL = "x{j} = Add(r{i}, t{i})"
CROPPING_LAYERS = {
    "crop_by_the_dilation": f"{CONVOLUTION} r{{i}} = Slice(x{{i}}, d{{d}}, end, two) {RESIDUAL}",
    "crop_first": f"r{{i}} = Slice(x{{i}}, d{{d}}, end, two) {CONVOLUTION} {RESIDUAL}",
    "crop_to_the_result": f"""{CONVOLUTION} s{{i}} = Shape<start=2>(c{{i}}) n{{i}} = Neg(s{{i}})
        r{{i}} = Slice(x{{i}}, n{{i}}, end, two) {RESIDUAL}""",
    "differences": """r{i} = Slice(x{i}, d{d}, end, two) h{i} = Slice(x{i}, zero, minus{d}, two)
        t{i} = Sub(r{i}, h{i}) x{j} = Tanh(t{i})""",
    "crop_both_ends": "r{i} = Slice(x{i}, d{d}, minus1, two) x{j} = Sin(r{i})",
    "crop_the_middle": f"""{CONVOLUTION} s{{i}} = Shape<start=2>(c{{i}})
        all{{i}} = Shape<start=2>(x{{i}}) spare{{i}} = Sub(all{{i}}, s{{i}})
        from{{i}} = Div(spare{{i}}, two) to{{i}} = Add(from{{i}}, s{{i}})
        r{{i}} = Slice(x{{i}}, from{{i}}, to{{i}}, two) {RESIDUAL}""",
}


@pytest.mark.parametrize("shapes", [None, {"x0": (1, 2, 500)}], ids=["tuned", "generic"])
@pytest.mark.parametrize("name", CROPPING_LAYERS)
def test_a_chain_of_crops_at_a_dynamic_length(name, shapes, device):
    layers = [CROPPING_LAYERS[name].format(i=i, j=i + 1, d=2 ** (i % 4)) for i in range(60)]
    constants = {f"d{d}": [d] for d in (1, 2, 4, 8)} | {f"minus{d}": [-d] for d in (1, 2, 4, 8)}
    model = to_model(
        f"(float[b,2,t] x0) => (x60) {{ {' '.join(layers)} }}",
        w=normal(2, 2, 2) / 8,
        end=END,
        zero=[0],
        two=[2],
        **constants,
    )
    engine = quenchrt.build(model, "fp32", shapes, device, effort=0)
    check_runs(engine, model, [{"x0": normal(2, 2, 300) / 1e18}, {"x0": normal(1, 2, 226) / 1e18}])


@pytest.mark.parametrize("node", ["Concat<axis=1>", "Concat<axis=0>", "Sum"])
def test_thousands_of_inputs(node):
    names = [f"x{i}" for i in range(2000)]
    declared = ", ".join(f"float[b,2] {name}" for name in names)
    model = to_model(f"({declared}) => (y) {{ y = {node}({', '.join(reversed(names))}) }}")
    runs = [{name: np.full((3, 2), i, np.float32) for i, name in enumerate(names)}]
    check_runs(quenchrt.build(model, device="cpu"), model, runs)


GROWING_BODIES = {
    "rows": "next = SequenceInsert(s, x)",
    "two_at_a_time": "m = Neg(x) t = SequenceInsert(s, x) next = SequenceInsert(t, m)",
    "from_the_last": "last = SequenceAt(s, minus1) t = Sin(last) next = SequenceInsert(s, t)",
    "of_varying_size": """r = Mod(i, three) to = Unsqueeze(r, zero) t = Slice(x, zero, to, axis)
        next = SequenceInsert(s, t)""",
    "now_and_then": """r = Mod(i, three) keep = Cast<to=9>(r) next = If(keep) <
        then_branch = t () => (a) { f = Cast<to=1>(i) t = Mul(x, f) a = SequenceInsert(s, t) },
        else_branch = e () => (b) { b = Identity(s) }>""",
    "in_an_inner_loop": """r = Mod(i, three) u = SequenceInsert(s, x) next = Loop(r, , u) <
        body = n (int64 j, bool e, seq(float) v) => (f, seq(float) more) { f = Identity(e)
            last = SequenceAt(v, minus1) t = Sin(last) more = SequenceInsert(v, t) }>""",
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", GROWING_BODIES)
def test_a_sequence_grows_in_place(name, axis, device, tmp_path):
    model = to_model(
        f"""(float[3,4] x, int64 k) => (y) {{ start = SequenceConstruct(x)
            all = Loop(k, , start) <
              body = b (int64 i, bool c, seq(float) s) => (d, seq(float) next) {{
                d = Identity(c) {GROWING_BODIES[name]} }}>
            y = ConcatFromSequence<axis={axis}>(all) }}""",
        zero=[0],
        minus1=-1,
        three=3,
        axis=[axis],
    )
    engine = quenchrt.build(model, "fp32", device=device, effort=0, dump=tmp_path)
    check_runs(engine, model, [{"x": normal(3, 4), "k": k} for k in (5, 0, 200, 1)])
    (script,) = tmp_path.rglob("*script*")
    # Each loop appends the elements, the shapes and the offsets.
    appends = re.findall(r"append \(\w+, \w+, \w+\)", script.read_text())
    assert len(appends) == script.read_text().count("for s")
