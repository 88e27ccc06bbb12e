"""Each type of layer, against PyTorch or NumPy."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorrt_layers import Layers, out, randn
from tensorrt_script import run

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

Op = trt.ElementWiseOperation
Mode = trt.SampleMode


@pytest.fixture
def net(device):
    return Layers(device)


@pytest.fixture(params=[False, True], ids=["fixed", "dynamic"])
def axes(request):
    """Gives the axes that are to be dynamic, or none."""
    return lambda *dynamic: dynamic if request.param else ()


def test_activations(net):
    x = randn(3, 8) * 2
    tensor = net.input(x)
    for name, settings, expected in [
        ("RELU", {}, x.relu()),
        ("SIGMOID", {}, x.sigmoid()),
        ("TANH", {}, x.tanh()),
        ("LEAKY_RELU", {"alpha": 0.3}, F.leaky_relu(x, 0.3)),
        ("ELU", {"alpha": 0.7}, F.elu(x, 0.7)),
        ("SELU", {}, F.selu(x)),
        ("SELU", {"alpha": 2, "beta": 3}, 3 * F.elu(x, 2)),
        ("SOFTSIGN", {}, F.softsign(x)),
        ("SOFTPLUS", {}, F.softplus(x)),
        ("SOFTPLUS", {"alpha": 0.5, "beta": 2}, F.softplus(x, 2)),
        ("CLIP", {"alpha": -1, "beta": 0.5}, x.clamp(-1, 0.5)),
        ("HARD_SIGMOID", {"alpha": 1 / 6, "beta": 0.5}, F.hardsigmoid(x)),
        ("SCALED_TANH", {"alpha": 2, "beta": 0.3}, 2 * (0.3 * x).tanh()),
        ("THRESHOLDED_RELU", {"alpha": 0.4}, F.threshold(x, 0.4, 0)),
        ("GELU_ERF", {}, F.gelu(x)),
        ("GELU_TANH", {}, F.gelu(x, approximate="tanh")),
    ]:
        net.expect(out(net.add_activation(tensor, trt.ActivationType[name]), **settings), expected)
    whole = x.int()
    clip = net.add_activation(net.input(whole), trt.ActivationType.CLIP)
    net.expect(out(clip, alpha=-1, beta=3e38), whole.clamp(min=-1))
    slopes = randn(1, 8)
    net.expect(out(net.add_parametric_relu(tensor, net.constant(slopes))), F.prelu(x, slopes[0]))
    net.check()


def test_unary_operations(net):
    x = torch.tensor([-2.5, -0.5, 0.25, 0.75, 1.5, 2.5, torch.inf, torch.nan])
    tensor = net.input(x)
    for op in trt.UnaryOperation:
        if op.name != "NOT":
            function = getattr(torch, {"RECIP": "reciprocal"}.get(op.name, op.name.lower()))
            expected = torch.from_numpy(np.sign(x.numpy())) if op.name == "SIGN" else function(x)
            net.expect(out(net.add_unary(tensor, op)), expected)
    net.expect(out(net.add_unary(net.input(x > 0), trt.UnaryOperation.NOT)), ~(x > 0))
    net.check()


def test_elementwise_operations_broadcast(net, axes):
    a, b = randn(2, 3, 4).abs(), randn(1, 3, 1) * 3
    i, j = torch.tensor([[7], [-7], [6], [-(2**31)]]).int(), torch.tensor([[2, -2, 3]]).int()
    arithmetic = {"SUM": "add", "PROD": "mul", "MAX": "maximum", "MIN": "minimum", "SUB": "sub"}
    arithmetic |= {"FLOOR_DIV": "floor_divide", "EQUAL": "eq", "GREATER": "gt", "LESS": "lt"}
    for x, y, functions in [
        (a, b, arithmetic | {"DIV": "div", "POW": "pow"}),
        (i[:3], j, arithmetic),
        (i, j, {"FLOOR_DIV": "floor_divide"}),
        (a > 0.5, b > 0, {"AND": "logical_and", "OR": "logical_or", "XOR": "logical_xor"}),
        (a.half(), b, {"SUM": "add"}),
    ]:
        first, second = net.input(x, axes(0)), net.constant(y)
        for op, function in functions.items():
            net.expect(
                out(net.add_elementwise(first, second, Op[op])), getattr(torch, function)(x, y)
            )
    chosen = net.add_select(net.constant(b > 0), net.input(a, axes(0)), net.constant(b))
    net.expect(out(chosen), torch.where(b > 0, a, b))
    net.check()


def test_scale_takes_shift_scale_and_power_in_that_order(net, axes):
    x = randn(2, 3, 4, 5).abs()
    tensor = net.input(x, axes(0))
    for mode, shape in ("UNIFORM", (1,)), ("CHANNEL", (3, 1, 1)), ("ELEMENTWISE", (3, 4, 5)):
        shift, scale, power = randn(3, *shape).abs()
        layer = net.add_scale(
            tensor, trt.ScaleMode[mode], shift.numpy(), scale.numpy(), power.numpy()
        )
        net.expect(out(layer), (x * scale + shift) ** power)
    last = randn(5)
    layer = net.add_scale_nd(
        tensor, trt.ScaleMode.CHANNEL, trt.Weights(), last.numpy(), channel_axis=3
    )
    net.expect(out(layer), x * last)
    net.check()


def test_conversions(net):
    x = randn(2, 5) * 4
    tensor = net.input(x)
    net.expect(out(net.add_cast(tensor, trt.int32)), x.int())
    identity = net.add_identity(tensor)
    identity.set_output_type(0, trt.int32)
    net.expect(out(net.add_cast(out(identity), trt.float32)), x.trunc())
    net.expect(out(net.add_identity(net.constant(2.5))), torch.tensor(2.5))
    net.expect(net.constant([1, 2]), torch.tensor([1, 2]))
    net.check()


def test_convolutions(net, axes):
    x, w, b = randn(2, 4, 9, 8), randn(6, 2, 3, 2), randn(6)
    tensor = net.input(x, axes(0, 2, 3))

    def layer(**settings):
        made = net.add_convolution_nd(tensor, 6, (3, 2), w.numpy(), b.numpy())
        assert made.get_output(0).shape[1] == 6  # Though the weights do not fit yet.
        return out(made, num_groups=2, **settings)

    def padded(left, right, top, bottom, **settings):
        return F.conv2d(F.pad(x, (left, right, top, bottom)), w, b, groups=2, **settings)

    net.expect(layer(padding_nd=(1, 2), dilation_nd=(2, 1)), padded(2, 2, 1, 1, dilation=(2, 1)))
    net.expect(layer(pre_padding=(0, 1), post_padding=trt.DimsHW(2, 0)), padded(1, 0, 0, 2))
    for mode, pads in [
        ("SAME_UPPER", (0, 1, 1, 1)),
        ("SAME_LOWER", (1, 0, 1, 1)),
    ]:
        same = layer(padding_nd=(5, 5), padding_mode=trt.PaddingMode[mode])
        net.expect(same, padded(*pads))
    rounded = layer(stride_nd=(4, 4), padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP)
    net.expect(rounded, padded(0, 2, 0, 2, stride=4))

    by_inputs = net.add_convolution_nd(tensor, 6, (3, 2), trt.Weights())
    by_inputs.set_input(1, net.input(w))
    by_inputs.set_input(2, net.constant(b))
    net.expect(out(by_inputs, num_groups=2), padded(0, 0, 0, 0))

    deep, cube = randn(2, 3, 2, 4, 4, 4), randn(5, 2, 2, 2, 2)
    net.expect(
        out(net.add_convolution_nd(net.input(deep, axes(0)), 5, (2, 2, 2), cube.numpy())),
        F.conv3d(deep.flatten(0, 1), cube).unflatten(0, (2, 3)),
    )
    net.check()


def test_deconvolutions(net, axes):
    x, w, b = randn(2, 4, 5, 4), randn(4, 3, 3, 3), randn(6)
    tensor = net.input(x, axes(0, 2))
    whole = F.conv_transpose2d(x, w, b, stride=2, groups=2)
    for settings, expected in [
        ({"padding_nd": (1, 2)}, whole[..., 1:-1, 2:-2]),
        ({"pre_padding": (1, 0), "post_padding": (0, 2)}, whole[..., 1:, :-2]),
        ({"padding_mode": trt.PaddingMode.SAME_UPPER}, whole[..., :-1, :-1]),
        ({"padding_mode": trt.PaddingMode.SAME_LOWER}, whole[..., 1:, 1:]),
    ]:
        layer = net.add_deconvolution_nd(tensor, 6, (3, 3), w.numpy(), b.numpy())
        net.expect(out(layer, num_groups=2, stride_nd=(2, 2), **settings), expected)
    net.check()


def test_pooling_and_lrn(net, axes):
    x = randn(2, 6, 8, 7)
    tensor = net.input(x, axes(0, 2))

    def pool(kind, **settings):
        return out(net.add_pooling_nd(tensor, trt.PoolingType[kind], (3, 3)), **settings)

    net.expect(pool("MAX"), F.max_pool2d(x, 3))
    strided = {"stride_nd": (2, 2), "padding_nd": (1, 1)}
    for rounds_up, excludes in itertools.product([False, True], repeat=2):
        mode = trt.PaddingMode(int(rounds_up))
        net.expect(
            pool("AVERAGE", padding_mode=mode, average_count_excludes_padding=excludes, **strided),
            F.avg_pool2d(x, 3, 2, 1, rounds_up, not excludes),
        )
    for mode in "EXPLICIT_ROUND_UP", "CAFFE_ROUND_UP":
        rounded = pool("MAX", padding_mode=trt.PaddingMode[mode], **strided)
        net.expect(rounded, F.max_pool2d(x, 3, 2, 1, ceil_mode=True))
    blend = 0.75 * F.max_pool2d(x, 3) + 0.25 * F.avg_pool2d(x, 3)
    net.expect(pool("MAX_AVERAGE_BLEND", blend_factor=0.25), blend)
    net.expect(out(net.add_lrn(tensor, 3, 0.1, 0.6, 2)), F.local_response_norm(x, 3, 0.1, 0.6, 2))
    net.check()


def test_products(net, axes):
    a, b, v = randn(2, 3, 4), randn(1, 5, 4), randn(2, 4)
    ta, tb, tv = net.input(a, axes(0)), net.constant(b), net.input(v, axes(0))
    none, transpose, vector = trt.MatrixOperation
    for operands, expected in [
        ((ta, none, tb, transpose), a @ b.mT),
        ((ta, transpose, ta, none), a.mT @ a),
        ((ta, none, tv, vector), torch.einsum("bij,bj->bi", a, v)),
        ((tv, vector, tb, transpose), v @ b[0].T),
        ((tv, vector, tv, vector), (v * v).sum(1)),
    ]:
        net.expect(out(net.add_matrix_multiply(*operands)), expected)
    net.expect(out(net.add_einsum([ta, tv], "bij,bj->ib")), torch.einsum("bij,bj->ib", a, v))
    x, w, bias = randn(2, 3, 4, 2, 2), randn(5, 16), randn(5)
    dense = net.add_fully_connected(net.input(x, axes(0)), 5, w.numpy(), bias.numpy())
    net.expect(out(dense), F.linear(x.flatten(2), w, bias)[..., None, None])
    net.check()


def test_axes_are_bit_masks(net, axes):
    x = randn(2, 4, 3, 5)
    tensor = net.input(x, axes(0, 2))
    for op, function in ("SUM", x.sum), ("MAX", x.amax), ("MIN", x.amin), ("AVG", x.mean):
        net.expect(
            out(net.add_reduce(tensor, trt.ReduceOperation[op], 0b0101, False)), function((0, 2))
        )
    net.expect(out(net.add_reduce(tensor, trt.ReduceOperation.PROD, 2, True)), x.prod(1, True))
    net.expect(out(net.add_softmax(tensor)), x.softmax(1))
    net.expect(out(net.add_softmax(tensor), axes=8), x.softmax(3))
    for op in trt.TopKOperation:
        layer = net.add_topk(tensor, op, 2, 1 << 3)
        if op.name == "MIN":
            layer.set_input(1, net.constant(3, torch.int32))
        values, indices = x.topk(2 + int(op), 3, largest=op.name == "MAX")
        net.expect(layer.get_output(0), values)
        net.expect(layer.get_output(1), indices.int())
    sums = net.add_cumulative(tensor, net.constant(2), trt.CumulativeOperation.SUM, True, True)
    net.expect(out(sums), x.flip(2).cumsum(2).flip(2) - x)
    net.check()


def test_normalization(net, axes):
    x = randn(2, 4, 3, 5)
    tensor = net.input(x, axes(0))

    def expect(shape, mask, normalised, spread=lambda each: each, **settings):
        scale, bias = randn(2, *shape)
        layer = net.add_normalization(tensor, net.constant(scale), net.constant(bias), mask)
        net.expect(out(layer, **settings), normalised * spread(scale) + spread(bias))

    expect((1, 1, 3, 5), 0b1100, F.layer_norm(x, (3, 5), eps=0.1), epsilon=0.1)
    expect((1, 4, 1, 1), 0b1100, F.instance_norm(x))
    expect((1, 4, 1, 1), 0b0010, F.layer_norm(x.movedim(1, 3), (4,)).movedim(3, 1))
    expect((1, 4, 1, 1), 0b1100, F.group_norm(x, 2), num_groups=2)
    expect(
        (1, 2, 1, 1), 0b1100, F.group_norm(x, 2), lambda g: g.repeat_interleave(2, 1), num_groups=2
    )
    net.check()


def test_shuffles_concatenation_and_padding(net, axes):
    x = randn(2, 3, 4, 5)
    tensor = net.input(x, axes(0))
    net.expect(out(net.add_shuffle(tensor)), x)
    whole = out(
        net.add_shuffle(tensor),
        first_transpose=(0, 2, 1, 3),
        reshape_dims=(0, 0, -1),
        second_transpose=trt.Permutation([2, 0, 1]),
    )
    net.expect(whole, x.transpose(1, 2).flatten(2).permute(2, 0, 1))
    empty = net.add_shuffle(out(net.add_slice(net.constant(x), (0,) * 4, (2, 3, 0, 5), (1,) * 4)))
    net.expect(out(empty, reshape_dims=(0, 7), zero_is_placeholder=False), torch.zeros(0, 7))
    doubled = out(net.add_elementwise(tensor, tensor, Op.SUM))
    net.expect(out(net.add_concatenation([tensor, doubled])), torch.cat([x, 2 * x], 1))
    net.expect(out(net.add_concatenation([tensor, doubled]), axis=3), torch.cat([x, 2 * x], 3))
    net.expect(out(net.add_padding_nd(tensor, (1, -2), (0, 3))), F.pad(x, (-2, 3, 1, 0)))
    wider = out(net.add_unsqueeze(tensor, net.constant([1, -1])))
    net.expect(out(net.add_squeeze(wider, net.constant([1]))), x[..., None])
    net.check()


def test_shapes_follow_from_the_values_of_shape_tensors(net):
    x = randn(2, 6, 4)
    tensor = net.input(x, dynamic=[0])
    sizes = out(net.add_shape(tensor))
    net.expect(sizes, torch.tensor(x.shape))
    batch = out(net.add_gather(sizes, net.constant([0]), 0))
    rest = out(net.add_slice(sizes, (1,), (2,), (1,)))
    halved = out(net.add_elementwise(rest, net.constant([2, 1]), Op.FLOOR_DIV))
    layer = net.add_shuffle(tensor)
    layer.set_input(1, out(net.add_concatenation([batch, halved, net.constant([-1], torch.int32)])))
    net.expect(out(layer), x.reshape(2, 3, 4, 2), shape=(-1, 3, 4, 2))
    net.check()


@pytest.mark.parametrize("by_inputs", [False, True])
def test_slices(net, axes, by_inputs):
    x = randn(5, 6)
    tensor = net.input(x, axes(1))
    spellings = {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect", "FILL": "constant"}
    inside = [((1, 0), (2, 3), (2, 2)), ((4, 5), (5, 3), (-1, -2)), ((2, 1), (3, 4), (0, 0))]
    outside = [((-2, -1), (9, 9), (1, 1)), ((7, -8), (6, 7), (-2, 3))]
    for mode, (start, size, stride) in [
        *itertools.product(["STRICT_BOUNDS"], inside),
        *itertools.product(spellings, outside),
    ]:
        layer = net.add_slice(tensor, *([()] * 3 if by_inputs else (start, size, stride)))
        assert out(layer, mode=Mode[mode]).dtype == trt.float32
        for i, values in enumerate((start, size, stride) if by_inputs else ()):
            layer.set_input(1 + i, net.constant(values, torch.int32))
        fill = {"constant_values": 2.5} if mode == "FILL" else {}
        if fill:
            layer.set_input(4, net.constant(2.5))
        around = np.pad(x.numpy(), 20, spellings.get(mode, "edge"), **fill)
        places = (20 + a + np.arange(n) * d for a, n, d in zip(start, size, stride, strict=True))
        net.expect(out(layer), torch.from_numpy(around[np.ix_(*places)]), shape=size)
    net.expect(out(net.add_slice(tensor, (1,), (2,), (3,)), axes=(0,)), x[1::3])
    net.check()


def test_a_slice_whose_sizes_and_strides_are_dynamic(net):
    x = randn(3, 7)
    tensor = net.input(x, dynamic=[0, 1])
    sizes = out(net.add_shape(tensor))
    trimmed = net.add_slice(tensor, (0, 1), (), (1, 1))
    trimmed.set_input(2, out(net.add_elementwise(sizes, net.constant([0, 2]), Op.SUB)))
    net.expect(out(trimmed), x[:, 1:-1])
    corners = net.add_slice(tensor, (0, 0), (2, 2), ())
    corners.set_input(3, out(net.add_elementwise(sizes, net.constant([1, 1]), Op.SUB)))
    net.expect(out(corners), x[::2, ::6], shape=(2, 2))
    net.check()


def test_resizing(net, axes):
    x = randn(2, 3, 5, 4)
    tensor = net.input(x, axes(0, 2))
    coordinates = trt.ResizeCoordinateTransformation
    net.expect(out(net.add_resize(tensor), scales=[1, 1, 1.5, 2]), F.interpolate(x, (7, 8)))
    for mode, name in ("LINEAR", "bilinear"), ("CUBIC", "bicubic"):
        for corners in True, False:
            resized = out(
                net.add_resize(tensor),
                scales=[1, 1, 1.5, 0.8],
                resize_mode=trt.InterpolationMode[mode],
                coordinate_transformation=coordinates["ALIGN_CORNERS" if corners else "HALF_PIXEL"],
            )
            net.expect(resized, F.interpolate(x, (7, 3), mode=name, align_corners=corners))
    layer = net.add_resize(tensor)
    batch = out(net.add_slice(out(net.add_shape(tensor)), (0,), (2,), (1,)))
    layer.set_input(1, out(net.add_concatenation([batch, net.constant([9, 3])])))
    rounding = trt.ResizeRoundMode.HALF_UP
    exact = out(layer, coordinate_transformation=coordinates.HALF_PIXEL, nearest_rounding=rounding)
    net.expect(exact, F.interpolate(x, (9, 3), mode="nearest-exact"))
    net.check()


def test_gathers_and_scatters(net, axes):
    x = randn(2, 3, 5)
    tensor = net.input(x, axes(0))
    rows = torch.tensor([[4, 0], [-1, 2]], dtype=torch.int32)
    net.expect(out(net.add_gather(tensor, net.constant(rows), 2)), x[..., rows])
    by_item = net.add_gather(tensor, net.input(rows, axes(0)), 2)
    net.expect(
        out(by_item, num_elementwise_dims=1), torch.stack([x[i][:, rows[i]] for i in (0, 1)])
    )
    order = x.argsort(2)[..., :2]
    indices, updates = net.input(order, axes(0)), randn(2, 3, 2)
    elements = net.add_gather_v2(tensor, indices, trt.GatherMode.ELEMENT)
    net.expect(out(elements, axis=2), x.gather(2, order))
    scatter = net.add_scatter(tensor, indices, net.input(updates, axes(0)), trt.ScatterMode.ELEMENT)
    net.expect(out(scatter, axis=2), x.scatter(2, order, updates))
    pairs = torch.tensor([[1, 2], [0, 1]])
    net.expect(
        out(net.add_gather_v2(tensor, net.constant(pairs), trt.GatherMode.ND)), x[tuple(pairs.T)]
    )
    scatter = net.add_scatter(
        tensor, net.constant(pairs), net.constant(x[0, :2]), trt.ScatterMode.ND
    )
    net.expect(out(scatter), x.index_put(tuple(pairs.T), x[0, :2]))
    hot = net.add_one_hot(indices, net.constant([0.0, 1.0]), net.constant(5), -1)
    net.expect(out(hot), F.one_hot(order, 5).float())
    net.check()


def test_grid_samples(net):
    x, grid = randn(1, 2, 4, 5), randn(1, 3, 3, 2)
    inputs = net.input(x), net.input(grid)
    net.expect(out(net.add_grid_sample(*inputs)), F.grid_sample(x, grid, align_corners=False))
    cubic = trt.InterpolationMode.CUBIC
    for mode, name in (Mode.CLAMP, "border"), (Mode.REFLECT, "reflection"):
        layer = net.add_grid_sample(*inputs)
        sampled = out(layer, sample_mode=mode, interpolation_mode=cubic, align_corners=True)
        net.expect(sampled, F.grid_sample(x, grid, "bicubic", name, True))
    net.check()


def test_a_linear_space_has_a_step_for_each_axis(net):
    linspace = trt.FillOperation.LINSPACE
    net.expect(out(net.add_fill((4,), linspace), alpha=1.5, beta=0.5), torch.arange(1.5, 3.5, 0.5))
    large = out(net.add_fill((2,), linspace, trt.int64), alpha=2**60 + 1, beta=2)
    difference = net.add_elementwise(large, net.constant([2**60]), Op.SUB)
    net.expect(out(difference), torch.tensor([1, 3]))
    layer = net.add_fill((), linspace, trt.int32)
    layer.set_input(0, out(net.add_shape(net.input(randn(2, 3), dynamic=[0]))))
    layer.set_input(1, net.constant(5, torch.int32))
    layer.set_input(2, net.constant([10, -1], torch.int32))
    net.expect(out(layer), torch.tensor([[5, 4, 3], [15, 14, 13]]).int(), shape=(-1, 3))
    net.check()


def test_random_fills(net):
    for name in "RANDOM_UNIFORM", "RANDOM_NORMAL":
        draws = out(net.add_fill((100, 100), trt.FillOperation[name]), alpha=2, beta=5)
        draws.name = name
        net.mark_output(draws)
    uniform, normal = run(net.engine().create_execution_context(), net.device).values()
    np.testing.assert_allclose(
        [uniform.min(), uniform.max(), uniform.mean()], [2, 5, 3.5], atol=0.1
    )
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 5], atol=0.4)


def test_quantization_around_a_convolution(device):
    net = Layers(device, flags=1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    x, w = randn(1, 8, 4, 4), randn(8, 8, 1, 1)
    scales = w.abs().amax((1, 2, 3)) / 127

    def rounded(tensor, scale, **settings):
        codes = out(net.add_quantize(tensor, net.constant(scale)), **settings)
        assert codes.dtype == trt.int8
        return out(net.add_dequantize(codes, net.constant(scale)), **settings)

    layer = net.add_convolution_nd(rounded(net.input(x), 0.02), 8, (1, 1), trt.Weights())
    layer.set_input(1, rounded(net.constant(w), scales, axis=0))
    x = torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -128, 127)
    w = torch.fake_quantize_per_channel_affine(w, scales, torch.zeros(8).int(), 0, -128, 127)
    net.expect(out(layer), F.conv2d(x, w))
    net.check()


def test_four_bit_weights_have_a_scale_for_each_block(net):
    codes, scales = torch.arange(-8, 8), randn(2, 2).abs()
    packed = ((codes[::2] & 15) | (codes[1::2] & 15) << 4).to(torch.uint8).numpy()
    weights = out(net.add_constant((2, 8), trt.Weights(trt.int4, packed.ctypes.data, 16)))
    assert weights.dtype == trt.int4
    layer = net.add_dequantize(weights, net.constant(scales), trt.float32)
    net.expect(out(layer), codes.reshape(2, 8) * scales.repeat_interleave(4, 1))
    net.check()


def with_room_for(net, rows, tensor, axis):
    """Pads a size that data gives, since the tests' outputs have a fixed one."""
    layer = net.add_slice(tensor, (0,), (rows,), (1,))
    layer.set_input(4, net.constant(-1, torch.int32))
    return out(layer, axes=(axis,), mode=Mode.FILL)


def test_non_zero(net):
    x = randn(3, 4).relu()
    found = out(net.add_non_zero(net.input(x)))
    assert found.shape == (2, -1)
    expected = x.nonzero().T.int()
    net.expect(
        with_room_for(net, 12, found, 1), F.pad(expected, (0, 12 - len(expected.T)), value=-1)
    )
    net.check()


@pytest.mark.parametrize(("per_class", "limit"), [(False, 5000), (True, 4)])
def test_nms_sorts_each_item_by_score(net, per_class, limit):
    # Boxes 0 and 1 overlap, and 2 is apart. With boxes of its own, class 1 has 1 and 2 overlap.
    boxes = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    boxes = torch.stack([boxes, boxes.flip(0)], 1) if per_class else boxes
    scores = torch.tensor(
        [[[0.5, 0.3], [0.4, 0.9], [0.6, 0.05]], [[0.7, 0.2], [0.8, 0.3], [0.25, 0.95]]]
    )
    layer = net.add_nms(
        net.input(torch.stack([boxes] * 2)), net.input(scores), net.constant(3, torch.int32)
    )
    layer.set_input(3, net.constant(0.5))
    layer.set_input(4, net.constant(0.1))
    layer.topk_box_limit = limit
    rows = [(0, 1, 1), (0, 0, 2), (0, 0, 0), (1, 1, 2), (1, 0, 1)]
    rows += [] if per_class else [(1, 1, 1), (1, 0, 2)]
    padded = torch.tensor(rows + [(-1, -1, -1)] * (8 - len(rows))).int()
    net.expect(with_room_for(net, 8, layer.get_output(0), 0), padded)
    net.expect(layer.get_output(1), torch.tensor(len(rows)).int())
    net.check()


@pytest.mark.parametrize("trips", [3, 20])
def test_a_loop_iterates_and_concatenates(net, axes, trips):
    x, w = randn(2, trips, 4), randn(4, 4)
    tensor = net.input(x, axes(1))
    length = out(net.add_gather(out(net.add_shape(tensor)), net.constant(1), 0))
    loop = net.add_loop()
    loop.add_trip_limit(length, trt.TripLimit.COUNT)
    state = loop.add_recurrence(net.constant(torch.zeros(2, 4)))
    none = trt.MatrixOperation.NONE
    product = out(net.add_matrix_multiply(out(state), none, net.constant(w / 4), none))
    total = out(net.add_elementwise(product, out(loop.add_iterator(tensor, 1, True)), Op.SUM))
    step = out(net.add_activation(total, trt.ActivationType.TANH))
    state.set_input(1, step)
    assert state.loop == loop

    states = [torch.zeros(2, 4)]
    for item in x.flip(1).unbind(1):
        states.append((states[-1] @ w / 4 + item).tanh())
    net.expect(out(loop.add_loop_output(out(state), trt.LoopOutput.LAST_VALUE)), states[-1])
    for kind, expected in ("CONCATENATE", states[1:]), ("REVERSE", states[:0:-1]):
        stack = loop.add_loop_output(step, trt.LoopOutput[kind], 1)
        stack.set_input(1, length)
        net.expect(out(stack), torch.stack(expected, 1))
    net.check()


@pytest.mark.parametrize(("start", "steps"), [(6, 8), (1, 0)])
def test_a_conditional_in_a_loop_that_tests_its_condition_first(net, start, steps):
    def apply(op, a, b):
        b = net.constant(b, torch.int32) if isinstance(b, int) else b
        return out(net.add_elementwise(a, b, Op[op]))

    loop = net.add_loop()
    number = loop.add_recurrence(net.input(torch.tensor(start).int()))
    count = loop.add_recurrence(net.constant(0, torch.int32))
    loop.add_trip_limit(apply("GREATER", out(number), 1), trt.TripLimit.WHILE)
    collatz = net.add_if_conditional()
    collatz.set_condition(
        apply("EQUAL", apply("PROD", apply("DIV", out(number), 2), 2), out(number))
    )
    n = out(collatz.add_input(out(number)))
    number.set_input(
        1, out(collatz.add_output(apply("DIV", n, 2), apply("SUM", apply("PROD", n, 3), 1)))
    )
    count.set_input(1, apply("SUM", out(count), 1))
    net.expect(
        out(loop.add_loop_output(out(count), trt.LoopOutput.LAST_VALUE)), torch.tensor(steps).int()
    )
    net.check()


def test_nested_loops(net):
    x = randn(3, 4)
    outer, inner = net.add_loop(), net.add_loop()
    outer.add_trip_limit(net.constant(3), trt.TripLimit.COUNT)
    inner.add_trip_limit(net.constant(4), trt.TripLimit.COUNT)
    element = out(inner.add_iterator(out(outer.add_iterator(net.input(x)))))
    total = inner.add_recurrence(net.constant(0.0))
    total.set_input(1, out(net.add_elementwise(out(total), element, Op.SUM)))
    row_sum = out(inner.add_loop_output(out(total), trt.LoopOutput.LAST_VALUE))
    sums = outer.add_loop_output(row_sum, trt.LoopOutput.CONCATENATE)
    sums.set_input(1, net.constant(3))
    net.expect(out(sums), x.sum(1))
    net.check()
