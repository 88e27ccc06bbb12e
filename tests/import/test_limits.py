"""Small files that would take all time or memory, and those that fuzzing found to do harm."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import quenchrt

OPSETS = 'opset_import: ["": 23, "own": 1]'


def build(text, **weights):
    model = parser.parse_model(f"<ir_version: 10, {OPSETS}> model {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return quenchrt.build(model.SerializeToString(), device="cpu")


def chain(length, link):
    return " ".join(link.format(i=i, j=i + 1, odd=i % 2) for i in range(length))


@pytest.mark.parametrize("short", ["k", "v", "decay", "beta"])
def test_linear_attention_reads_no_token_that_is_not_there(short):
    widths = {"q": 4, "k": 4, "v": 4, "decay": 4, "beta": 1}
    inputs = ", ".join(f"float[1,{2 + (n != short)},{width}] {n}" for n, width in widths.items())
    node = "LinearAttention<q_num_heads = 1, kv_num_heads = 1>(q, k, v, , decay, beta)"
    with pytest.raises(quenchrt.Error, match="must have all the tokens"):
        build(f"({inputs}) => (y) {{ y, state = {node} }}")


def test_the_region_of_a_resize_is_short():
    node = 'Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, region, , sizes)'
    with pytest.raises(quenchrt.Error, match="a short list"):
        build(f"(float[4] x, float[2147483647] region) => (y) {{ y = {node} }}", sizes=[3])


def test_the_rank_is_limited_however_it_grows():
    with pytest.raises(quenchrt.Error, match="65 axes, but the limit is 64"):
        build(f"(int64[1,1] x0) => (x30) {{ {chain(30, 'x{j} = Gather(x{i}, x{i})')} }}")
    with pytest.raises(quenchrt.Error, match="the limit is 64"):
        build("(float[1] x) => (y) { y = Unsqueeze(x, axes) }", axes=np.arange(300_000))


def test_the_number_of_inputs_is_limited():
    inputs = ",".join(f"float x{i}" for i in range(10_001))
    with pytest.raises(quenchrt.Error, match="10001 inputs"):
        build(f"({inputs}) => (y) {{ y = Neg(x0) }}")


def test_a_vast_constant_is_not_evaluated():
    with pytest.raises(quenchrt.Error, match=r"NonZero.*the limit is 16777216"):
        build("() => (y) { r = Range(a, b, c)  y = NonZero(r) }", a=0, b=2**30, c=1)


@pytest.mark.parametrize(
    ("work", "length", "unit"),
    [
        ("w = Sin(outer)", 2**15, "elements"),
        ("s = Sin(outer)  w = ReduceSum(s, axes)", 2**20, "operations"),
    ],
)
def test_folding_is_limited(work, length, unit):
    with pytest.raises(quenchrt.Error, match=rf"take \d+ {unit}, but the limit is"):
        build(
            f"""(float[1,{length}] x) => (y) {{
                row = Range(first, last, step)  column = Unsqueeze(row, axes)
                outer = Mul(row, column)  {work}  y = MatMul(x, w)
            }}""",
            first=np.float32(0),
            last=np.float32(length),
            step=np.float32(1),
            axes=[1],
        )


def function(name, body):
    return f'<domain: "own", {OPSETS}> {name} (x) => (y) {{ {body} }}'


@pytest.mark.parametrize("work", ["Sin", "Identity"])
def test_functions_that_double_are_not_inlined_without_end(work):
    levels = [function(f"f{i + 1}", f"t = own.f{i}(x)  y = own.f{i}(t)") for i in range(40)]
    first = function("f0", f"y = {work}(x)")
    with pytest.raises(quenchrt.Error, match="expand"):
        build(f"(float[4] x) => (y) {{ y = own.f40(x) }} {first} {' '.join(levels)}")


def test_nested_loops_are_not_unrolled_without_end():
    body = "y0 = Sin(x0)"
    for i in range(12):
        body = f"""y{i + 1} = Loop(trips, , x{i + 1}) <body = inner{i} (int64 n{i}, bool go{i},
            float[4] x{i}) => (bool go{i}, float[4] y{i}) {{ {body} }}>"""
    with pytest.raises(quenchrt.Error, match="expands beyond the limit"):
        build(f"(float[4] x12) => (y12) {{ {body} }}", trips=16)
