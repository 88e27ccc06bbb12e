"""TensorRT's standard plugins, other than NMS, judged by ONNX's operators in other hands."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from small_models import by_onnxruntime, node_model, normal

import quenchrt


def run(device, plugin, feeds, constants=(), **attributes):
    model = node_model(plugin, feeds, ["f4"], "any.domain", constants, **attributes)
    given = {name: array for name, array in feeds.items() if name not in constants}
    return quenchrt.build(model, precision="fp32", device=device).run(given)["y0"]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)


def test_instance_normalization(device):
    x, scales, bias = normal(2, 3, 4, 5, 6), normal(3), normal(3, seed=1)
    y = by_onnxruntime("InstanceNormalization", {"x": x, "s": scales, "b": bias}, epsilon=0.1)
    weights = {"scales": scales.tolist(), "bias": numpy_helper.from_array(bias)}
    got = run(
        device, "InstanceNormalization_TRT", {"x": x}, epsilon=0.1, relu=1, alpha=0.25, **weights
    )
    assert_close(got, np.maximum(y, y / 4))


def test_group_normalization(device):
    x, scales, bias = normal(2, 6, 4, 5), normal(6, 1, 1), normal(6, 1, 1, seed=1)
    plain = {"x": x.reshape(2, 2, -1), "s": np.ones(2, "f4"), "b": np.zeros(2, "f4")}
    y = by_onnxruntime("InstanceNormalization", plain, epsilon=0.1).reshape(x.shape)
    feeds = {"x": x, "scales": scales.ravel(), "bias": bias.ravel()}
    assert_close(
        run(device, "GroupNormalizationPlugin", feeds, eps=0.1, num_groups=2), y * scales + bias
    )


def test_modulated_deformable_convolution(device):
    x, weight, bias = normal(1, 4, 6, 5), normal(2, 2, 2, 2), normal(2)
    offsets, mask = normal(1, 16, 4, 3), normal(1, 8, 4, 3)
    standard = {"x": x, "weight": weight, "offsets": offsets, "bias": bias, "mask": mask}
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    model = node_model("DeformConv", standard, ["f4"], group=2, offset_group=2, **window)
    (expected,) = ReferenceEvaluator(onnx.load_from_string(model)).run(None, standard)
    feeds = {"x": x, "offsets": offsets, "mask": mask, "weight": weight, "bias": bias}
    window = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
    got = run(device, "ModulatedDeformConv2d", feeds, group=2, deformable_group=2, **window)
    assert_close(got, expected)


def test_pillar_scatter_ignores_unused_pillars_and_reports_stray_ones(device):
    features, counts = normal(2, 7, 3), np.int32([7, 4])
    cells = np.random.default_rng(0).permutation(20)[:14].reshape(2, 7)
    coordinates = np.int32(np.stack([0 * cells, 0 * cells, cells // 5, cells % 5], -1))
    coordinates[1, 4:] = 1000
    features[1, 4:] = np.nan
    expected = np.zeros((2, 3, 20), "f4")
    for i, count in enumerate(counts):
        expected[i][:, cells[i, :count]] = features[i, :count].T
    feeds = {"features": features, "coordinates": coordinates, "counts": counts}
    got = run(device, "PillarScatterPlugin", feeds, dense_shape=[4, 5])
    assert_close(got, expected.reshape(2, 3, 4, 5))
    counts[1] = 5
    with pytest.raises(quenchrt.Error, match="coordinate 1000"):
        run(device, "PillarScatterPlugin", feeds, dense_shape=[4, 5])


@pytest.mark.parametrize("constants", [(), ("shapes", "starts")])
def test_multiscale_deformable_attention(device, constants):
    shapes, starts = np.int32([[4, 6], [2, 3]]), np.int32([0, 24])
    values, weights = normal(2, 30, 3, 8), normal(2, 5, 3, 2, 4)
    places = normal(2, 5, 3, 2, 4, 2) / 2 + 0.5
    expected = np.zeros((2, 5, 3, 8), "f4")
    for level, (start, (height, width)) in enumerate(zip(starts, shapes, strict=True)):
        x = values[:, start : start + height * width].transpose(0, 2, 3, 1)
        grid = places[:, :, :, level].transpose(0, 2, 1, 3, 4) * 2 - 1
        operands = {"x": x.reshape(6, 8, height, width), "grid": grid.reshape(6, 5, 4, 2)}
        samples = by_onnxruntime("GridSample", operands).reshape(2, 3, 8, 5, 4)
        expected += np.einsum("bmdqp,bqmp->bqmd", samples, weights[:, :, :, level])
    feeds = {"values": values, "shapes": shapes, "starts": starts, "at": places, "weights": weights}
    assert_close(run(device, "MultiscaleDeformableAttnPlugin_TRT", feeds, constants), expected)
    starts[1] = 25
    with pytest.raises(quenchrt.Error, match="bound 31"):
        run(device, "MultiscaleDeformableAttnPlugin_TRT", feeds, constants)


def pyramid():
    """Regions of a 128 x 256 image, two for each level at a scale of 48, and the levels' maps."""
    sides = np.float32(
        [[20, 25], [9, 30], [40, 35], [30, 60], [70, 60], [50, 90], [170, 90], [99, 99]]
    )
    low = np.abs(normal(1, 8, 2)) * 9
    maps = {f"map{i}": normal(1, 3, 32 >> i, 64 >> i) for i in range(4)}
    return np.concatenate([low, low + sides], -1), maps


@pytest.mark.parametrize(("ratio", "is_relative"), [(0, False), (2, True)])
def test_pyramid_roi_align(device, ratio, is_relative):
    regions, maps = pyramid()
    expected = [
        by_onnxruntime(
            "RoiAlign",
            {"x": x, "regions": regions[0, 2 * i : 2 * i + 2], "images": np.zeros(2, "i8")},
            output_height=3,
            output_width=3,
            sampling_ratio=ratio,
            spatial_scale=0.25 / 2**i,
        )
        for i, x in enumerate(maps.values())
    ]
    given = (regions / np.float32([256, 128] * 2))[..., ::-1].copy() if is_relative else regions
    got = run(
        device,
        "PyramidROIAlign_TRT",
        {"regions": given} | maps,
        image_size=[128, 256],
        fpn_scale=48,
        pooled_size=3,
        sampling_ratio=ratio,
        roi_coords_absolute=int(not is_relative),
        roi_coords_swap=int(is_relative),
    )
    assert_close(got, np.concatenate(expected)[None])


def test_legacy_pyramid_roi_align_samples_from_corner_to_corner(device):
    _, maps = pyramid()
    sides = np.float32([0.07, 0.15, 0.3, 0.6])
    regions = np.stack([np.float32([0.1, 0.2, 0.1 + side, 0.2 + side]) for side in sides])
    expected = []
    for (top, left, bottom, right), x in zip(regions, maps.values(), strict=True):
        grid = np.stack(np.meshgrid(np.linspace(left, right, 7), np.linspace(top, bottom, 7)), -1)
        operands = {"x": x, "grid": np.float32(grid[None] * 2 - 1)}
        expected.append(by_onnxruntime("GridSample", operands, align_corners=1))
    got = run(device, "PyramidROIAlign_TRT", {"regions": regions[None]} | maps, legacy=1)
    assert_close(got, np.concatenate(expected)[None])
