"""Convolutions with dynamic weights, and transposed ones with dilations."""

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt


@pytest.mark.parametrize(
    ("operator", "declared", "shapes"),
    [
        ("Conv", "k,4,3,3", [(3, 4, 3, 3), (1, 4, 3, 3), (7, 4, 3, 3)]),
        ("Conv<pads=[1,0,2,1], strides=[2,1]>", "5,4,p,q", [(5, 4, 1, 4), (5, 4, 3, 2)]),
        ('Conv<auto_pad="SAME_UPPER", group=2>', "k,d,p,q", [(2, 2, 4, 3), (6, 3, 2, 5)]),
        ("Conv<group=4, dilations=[2,1]>", "4,1,p,q", [(4, 1, 3, 3), (4, 1, 2, 6)]),
        ("ConvTranspose<strides=[2,3]>", "d,k,p,q", [(4, 3, 3, 2), (2, 1, 1, 7)]),
        ("ConvTranspose<strides=[3,2], dilations=[2,2]>", "4,3,p,q", [(4, 3, 1, 2), (4, 3, 5, 3)]),
        ("ConvTranspose<group=2, pads=[1,0,0,1]>", "d,k,3,2", [(4, 3, 3, 2), (6, 5, 3, 2)]),
    ],
)
def test_any_size_of_the_weight_may_be_dynamic(operator, declared, shapes, device):
    model = to_model(f"(float[n,c,h,v] x, float[{declared}] w) => (y) {{ y = {operator}(x, w) }}")
    groups = next((count for count in (2, 4) if f"group={count}" in operator), 1)
    runs = []
    for batch, shape in enumerate(shapes, 1):
        channels = shape[0] if "Transpose" in operator else shape[1] * groups
        runs.append({"x": normal(batch, channels, 9, 8), "w": normal(*shape)})
    check_runs(quenchrt.build(model, "fp32", device=device, effort=0), model, runs)


def test_no_filters_give_no_channels(device):
    model = to_model("(float[1,2,5] x, float[k,2,3] w) => (y) { y = Conv(x, w) }")
    engine = quenchrt.build(model, device=device, effort=0)
    assert engine.run({"x": normal(1, 2, 5), "w": normal(0, 2, 3)})["y"].shape == (1, 0, 3)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("dilation", [1, 2, 5, 9])
def test_transposed_strides_and_dilations(stride, dilation, device):
    for taps, before, after in (1, 0, 0), (2, 0, 1), (3, dilation, dilation), (5, 3 * dilation, 0):
        attributes = f"""strides=[{stride},2], dilations=[{dilation},3], group=2,
            pads=[{before},1,{after},0], output_padding=[{stride - 1},0]"""
        model = to_model(
            f"(float[1,4,h,3] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w) }}",
            w=normal(4, 3, taps, 2),
        )
        engine = quenchrt.build(model, "fp32", device=device, effort=0)
        check_runs(engine, model, [{"x": normal(1, 4, height, 3)} for height in (2, 11)])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_dilation_costs_nothing(stride, device):
    def cost(d):
        attributes = f"strides=[{stride},{stride}], dilations=[{d},{d}], pads=[{d},{d},{d},{d}]"
        model = to_model(
            f"(float[1,8,32,32] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w) }}",
            w=normal(8, 8, 3, 3),
        )
        engine = quenchrt.build(model, "fp32", device=device, effort=0)
        operations = sum(step["operations"] for step in engine.profile({"x": normal(1, 8, 32, 32)}))
        return np.array([operations, engine.inspect()["weight_bytes"]])

    assert (cost(25) <= 2 * cost(3)).all()
    assert (cost(1001) <= 2 * cost(3)).all()
