"""The attention, rotary embedding and cache update layers, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from tensorrt_layers import Layers, out, randn
from tensorrt_script import bind

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

Causal = trt.CausalMaskKind
SOFTMAX = trt.AttentionNormalizationOp.SOFTMAX
Q, K, V = randn(2, 4, 3, 16) / 4, randn(2, 2, 7, 16), randn(2, 2, 7, 16).flip(2)


@pytest.mark.parametrize("causal", Causal)
def test_attention_with_shared_keys_and_each_kind_of_mask(device, causal):
    net = Layers(device)
    inputs = [net.input(x, dynamic=[2]) for x in (Q, K, V)]
    diagonal = {Causal.NONE: 7, Causal.UPPER_LEFT: 0, Causal.LOWER_RIGHT: 4}[causal]
    triangle = torch.ones(3, 7, dtype=torch.bool).tril(diagonal)
    added = randn(2, 1, 3, 7)
    shown = (added > -0.5).index_fill(3, torch.tensor(0), True)
    for mask, whole in [
        (None, triangle),
        (shown, shown & triangle),
        (added, added.masked_fill(~triangle, -torch.inf)),
    ]:
        layer = net.add_attention_v2(*inputs, SOFTMAX, causal)
        if mask is not None:
            layer.mask = net.input(mask, dynamic=[2, 3])
        assert (layer.causal, layer.mask is None) == (causal != Causal.NONE, mask is None)
        expected = F.scaled_dot_product_attention(Q, K, V, whole, scale=1, enable_gqa=True)
        net.expect(out(layer, decomposable=True), expected)
    net.check(1e-3)


def test_attention_without_a_softmax_takes_no_mask(device):
    net = Layers(device)
    layer = net.add_attention(*map(net.input, (Q, K, V)), trt.AttentionNormalizationOp.NONE, False)
    net.expect(out(layer), Q @ K.repeat_interleave(2, 1).mT @ V.repeat_interleave(2, 1))
    net.check()
    layer.causal = True
    assert net.plan() is None
    assert "a mask needs the normalization SOFTMAX" in net.logger.take()


@pytest.mark.parametrize(("interleaved", "depth"), [(False, 0), (True, 8)])
def test_rotary_embedding_turns_pairs(device, interleaved, depth):
    net, turned = Layers(device), depth or 16
    angles, positions = randn(9, turned // 2), torch.tensor([[0, 1, 2], [8, 3, 5]])
    first = Q[..., :turned]
    pairs = (first[..., ::2], first[..., 1::2]) if interleaved else first.chunk(2, -1)
    z = torch.complex(*pairs) * torch.exp(1j * angles[positions][:, None])
    y = torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2)
    x = net.input(Q)
    for table in angles[positions], angles:
        cosines, sines = net.constant(table.cos()), net.constant(table.sin())
        layer = net.add_rotary_embedding(x, cosines, sines, interleaved, depth)
        if table is angles:
            layer.set_input(3, net.input(positions.int()))
        net.expect(out(layer), torch.cat([y, Q[..., turned:]], -1))
    net.check()


def test_a_cache_is_updated_in_place(device):
    net, update, starts = (
        Layers(device),
        randn(2, 2, 3, 16),
        torch.tensor([4, 1], dtype=torch.int32),
    )
    layer = net.add_kv_cache_update(*map(net.input, (K, update, starts)), trt.KVCacheMode.LINEAR)
    expected = K.clone()
    expected[0, :, 4:7], expected[1, :, 1:4] = update
    net.expect(out(layer), expected)
    context = net.check().create_execution_context()

    tensors = bind(context, device, **net.feeds)
    cache = tensors["x0"]
    assert context.execute_v2([tensors[name].data_ptr() for name in ("x0", "x1", "x2", "x0")])
    assert torch.equal(cache.cpu(), expected)


def test_the_second_normalization_scales_each_channel_of_a_group(device):
    net, x, scale, bias = Layers(device), randn(2, 6, 3, 3), randn(6), randn(6).flip(0)
    factors = (net.constant(each.reshape(1, 6, 1, 1)) for each in (scale, bias))
    layer = net.add_normalization_v2(net.input(x), *factors, 0b1100)
    net.expect(out(layer, num_groups=2), F.group_norm(x, 2, scale, bias))
    net.check()
