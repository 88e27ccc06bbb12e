"""What a mask or a border leaves out has no effect, and Resize has one answer."""

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt


def with_bad_border(*shape):
    x = normal(*shape)
    x[..., 0, :] = x[..., -1] = np.nan
    x[..., 0] = x[..., -1, :] = np.inf
    return x


def run(model, device, shapes=None, **feeds):
    return quenchrt.build(model, "fp32", shapes, device, effort=0).run(feeds)["y"]


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_a_grid_reads_zeros_outside(mode, device):
    node = f'GridSample<mode="{mode}">(x, grid)'
    model = to_model(f"(float[1,2,8,8] x, float[1,1,4,2] grid) => (y) {{ y = {node} }}", 20)
    grid = np.float32([[[[-3, 0], [0.1, 2], [5, -5], [0.1, 0.05]]]])
    engine = quenchrt.build(model, device=device, effort=0)
    check_runs(engine, model, [{"x": with_bad_border(1, 2, 8, 8), "grid": grid}])


def test_a_deformed_window_reads_zeros_outside(device):
    model = to_model(
        "(float[1,1,4,4] x, float[1,2,4,4] moves) => (y) { y = DeformConv(x, w, moves) }",
        19,
        w=normal(1, 1, 1, 1),
    )
    moves = np.full((1, 2, 4, 4), -9, np.float32)
    assert not run(model, device, x=with_bad_border(1, 1, 4, 4), moves=moves).any()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_reads_zeros_outside(mode, device):
    node = f'RoiAlign<mode="{mode}", sampling_ratio=2>(x, regions, images)'
    model = to_model(
        f"(float[1,2,8,8] x, float[2,4] regions) => (y) {{ y = {node} }}", images=[0, 0]
    )
    regions = np.float32([[20, 20, 30, 30], [-9, 2, -4, 5]])
    assert not run(model, device, x=with_bad_border(1, 2, 8, 8), regions=regions).any()


@pytest.mark.parametrize(
    ("attributes", "size", "spoiled"),
    [
        ('mode="linear"', 12, [5]),
        ('mode="cubic"', 12, [5]),
        ('mode="linear", coordinate_transformation_mode="asymmetric"', 24, [9, 10, 11]),
        ('mode="linear", antialias=1', 5, [1, 2]),
    ],
)
@pytest.mark.parametrize("shapes", [None, {"x": (12,)}])
def test_a_resize_reads_only_what_has_a_weight(attributes, size, spoiled, shapes, device):
    model = to_model(
        f"(float[n] x) => (y) {{ y = Resize<{attributes}>(x, , , size) }}", size=[size]
    )
    x = normal(12)
    x[5] = np.nan
    assert np.flatnonzero(np.isnan(run(model, device, shapes, x=x))).tolist() == spoiled


def test_computed_scales_have_one_answer(device):
    model = to_model(
        """(float[1,1,1,w] x, float[1,1,1,v] like) => (y) {
            have = Shape(x) want = Shape(like) below = Cast<to=1>(have) above = Cast<to=1>(want)
            scales = Div(above, below) y = Resize<mode="nearest">(x, scales) }""",
        10,
    )
    dynamic = quenchrt.build(model, device=device, effort=0)
    for have, want in (16, 7), (7, 16), (9, 9), (41, 2), (47, 94), (22, 13):
        feeds = {"x": normal(1, 1, 1, have), "like": normal(1, 1, 1, want)}
        fixed = run(model, device, {name: x.shape for name, x in feeds.items()}, **feeds)
        np.testing.assert_array_equal(dynamic.run(feeds)["y"], fixed)
        assert fixed.shape[-1] == int(np.float32(want) / np.float32(have) * np.float32(have))


@pytest.mark.parametrize("scale", [0.7, 1.3, 1.5])
def test_a_resized_length_is_float32s(scale, device):
    node = 'y = Resize<mode="linear">(x, , scales)'
    scales = np.float32([1, scale])
    constant = to_model(f"(float[1,n] x) => (y) {{ {node} }}", scales=scales)
    given = to_model(f"(float[1,n] x, float[2] scales) => (y) {{ {node} }}")
    for model, more in (constant, {}), (given, {"scales": scales}):
        engine = quenchrt.build(model, device=device, effort=0)
        check_runs(engine, model, [{"x": normal(1, n), **more} for n in (10, 90, 91, 170)], 1e-3)


@pytest.mark.parametrize("attributes", ["is_causal=0", "softcap=9.0"])
@pytest.mark.parametrize(
    ("declared", "inputs", "mask"),
    [
        ("bool[2,1,1,6]", "mask", (np.arange(6) < [[4], [5]]).reshape(2, 1, 1, 6)),
        ("float[1,6]", "mask", np.float32([[0, 0, 0, 0, -np.inf, -np.inf]])),
        ("int64[2]", ", , , mask", np.array([4, 5])),
    ],
)
def test_attention_ignores_its_padding(declared, inputs, mask, attributes, device):
    model = to_model(
        f"""(float[2,2,3,8] q, float[2,2,6,8] k, float[2,2,6,8] v, {declared} mask) => (y) {{
            y = Attention<{attributes}>(q, k, v, {inputs}) }}""",
        24,
    )
    q, k, v = normal(2, 2, 3, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 8, seed=1)
    expected = run(model, device, q=q, k=k, v=v, mask=mask)
    k[:, :, 5] = v[:, :, 5] = np.nan
    np.testing.assert_allclose(run(model, device, q=q, k=k, v=v, mask=mask), expected, 1e-5, 1e-6)


def test_a_batch_norm_keeps_the_digits_beside_a_large_mean(device):
    mean, variance = np.float32([1e7, 3]), np.float32([3, 2])
    model = to_model(
        "(float[n,2] x) => (y) { y = BatchNormalization(x, gain, shift, mean, variance) }",
        gain=[1.1, 0.9],
        shift=[0.1, 0.2],
        mean=mean,
        variance=variance,
    )
    x = mean + np.float32([[0, 0], [2, 1], [-3, 2]])
    expected = (np.float64(x) - mean) / np.sqrt(variance + 1e-5) * [1.1, 0.9] + [0.1, 0.2]
    np.testing.assert_allclose(run(model, device, x=x), expected, 1e-5)
