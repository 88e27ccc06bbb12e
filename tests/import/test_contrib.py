"""The operators of com.microsoft, judged by ONNX Runtime, which defines them."""

import numpy as np
import pytest
import torch
from small_models import by_onnxruntime, check_runs, node_model, normal, session_as_written
from torch.nn import functional as F

import quenchrt

DOMAIN = "com.microsoft"


def floats(**shapes):
    return {
        name: None if shape is None else normal(*shape, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def given(feeds):
    return {name: array for name, array in feeds.items() if array is not None}


def check(device, op_type, feeds, outputs=("f4",), domain=DOMAIN, tolerance=1e-4, **attributes):
    model = node_model(op_type, feeds, outputs, domain, **attributes)
    engine = quenchrt.build(model, precision="fp32", device=device)
    check_runs(engine, model, [given(feeds)], tolerance)


CONV = floats(x=(1, 4, 6, 5), w=(6, 2, 3, 3), bias=(6,))
WINDOW = {"group": 2, "pads": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("op_type", "feeds", "attributes"),
    [
        ("Gelu", floats(x=(3, 8)), {}),
        ("BiasGelu", floats(x=(3, 8), bias=(8,)), {}),
        ("FastGelu", floats(x=(3, 8), bias=(8,)), {}),
        ("QuickGelu", floats(x=(3, 8)), {}),
        ("FusedMatMul", floats(a=(2, 5, 3), b=(4, 5)), {"alpha": 0.3, "transA": 1, "transB": 1}),
        (
            "FusedMatMul",
            floats(a=(3, 2, 6, 5), b=(5, 2, 6, 4)),
            {"transBatchA": 1, "transBatchB": 1},
        ),
        ("TransposeMatMul", floats(a=(5, 3), b=(5, 4)), {"transA": 1}),
        ("FusedMatMul", floats(a=(5, 2, 3), b=(2, 5, 4)), {"transBatchA": 1, "transA": 1}),
        (
            "FusedGemm",
            floats(a=(3, 5), b=(4, 5), c=(4,)),
            {"transB": 1, "beta": 2.0, "activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        ("FusedConv", CONV | floats(z=(1, 6, 6, 5)), WINDOW | {"activation": "Relu"}),
        *(
            ("FusedConv", CONV, WINDOW | {"activation": name, "activation_params": parameters})
            for name, parameters in [
                ("Clip", [-1.0, 2.0]),
                ("HardSigmoid", [0.1, 0.4]),
                ("LeakyRelu", [0.2]),
            ]
        ),
    ],
)
def test_activations_and_products(device, op_type, feeds, attributes):
    check(device, op_type, feeds, **attributes)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f2", 4e-3)])
def test_norms(device, dtype, tolerance):
    def run(op_type, outputs, domain=DOMAIN, **shapes):
        feeds = {name: array.astype(dtype) for name, array in floats(**shapes).items()}
        check(device, op_type, feeds, outputs, domain, tolerance, epsilon=0.01)

    x, both = (2, 3, 8), [dtype, None, None, dtype]
    run("SkipLayerNormalization", both, x=x, skip=x, gamma=(8,), beta=(8,), bias=(8,))
    run("SkipLayerNormalization", [dtype], x=x, skip=(3, 8), gamma=(8,))
    run("SkipSimplifiedLayerNormalization", both, x=x, skip=x, gamma=(8,), bias=(8,))
    run("SimplifiedLayerNormalization", [dtype], "", x=x, scale=(8,))


@pytest.mark.parametrize("is_full", [False, True])
def test_embed_layer_normalization(device, is_full):
    ids = np.int32([[3, 9, 0], [7, 7, 1]])

    def extra(value):
        return value if is_full else None

    feeds = {"ids": ids, "segments": extra(ids % 2)}
    feeds |= floats(words=(10, 8), places=(5, 8), kinds=extra((2, 8)), gamma=(8,), beta=(8,))
    feeds |= {"mask": extra(np.int32(ids > 0)), "positions": extra(np.int32([[4, 2, 0]]))}
    check(device, "EmbedLayerNormalization", feeds, ["f4", "i4", "f4"])
    model = node_model("EmbedLayerNormalization", feeds, ["f4"], DOMAIN)
    with pytest.raises(quenchrt.Error, match="token 10"):
        quenchrt.build(model, device=device).run(given(feeds) | {"ids": ids + 1})


MASKS = {
    "none": None,
    "lengths": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 1]),
    "keys": np.int32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]]),
    "pairs": np.int32(normal(2, 5, 5) > -0.5),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention(device, mask):
    feeds = floats(x=(2, 5, 6), weights=(6, 28), bias=(28,)) | {"mask": MASKS[mask], "past": None}
    feeds |= floats(added=(1, 2, 5, 5))
    check(device, "Attention", feeds, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.1)


def test_causal_attention_with_a_past(device):
    feeds = floats(x=(2, 2, 6), weights=(6, 24), bias=(24,)) | {"mask": MASKS["keys"]}
    feeds |= floats(past=(2, 2, 2, 3, 4))
    check(device, "Attention", feeds, ["f4", "f4"], num_heads=2, unidirectional=1)


@pytest.mark.parametrize("mask", ["none", "lengths", "keys"])
def test_multi_head_attention(device, mask):
    feeds = floats(q=(2, 3, 8), k=(2, 5, 8), v=(2, 5, 12), bias=(28,)) | {"mask": MASKS[mask]}
    check(device, "MultiHeadAttention", feeds | floats(added=(2, 1, 3, 5)), num_heads=2)


def test_multi_head_attention_with_caches(device):
    x, past = (2, 2, 8), (2, 2, 3, 4)
    feeds = floats(q=x, k=x, v=x, bias=(24,), mask=None, added=None, keys=past, values=past)
    check(device, "MultiHeadAttention", feeds, ["f4"] * 3, num_heads=2, unidirectional=1)
    check(device, "MultiHeadAttention", floats(q=x, k=past, v=past, bias=(24,)), num_heads=2)


def test_packed_multi_head_attention_is_the_plain_one(device):
    def run(**feeds):
        model = node_model("MultiHeadAttention", feeds, ["f4"], DOMAIN, num_heads=2)
        return quenchrt.build(model, precision="fp32", device=device).run(feeds)["y0"]

    packed = normal(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 8) for i in range(3))
    for got in run(q=packed), run(q=q, k=packed[:, :, :, 1:].copy()):
        np.testing.assert_allclose(got, run(q=q, k=k, v=v), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 16), [2], 4, {}),
        ((2, 2, 3, 8), [[0, 1, 2], [5, 0, 3]], 4, {"interleaved": 1}),
        ((2, 3, 16), [[0, 1, 2], [5, 0, 3]], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(device, shape, positions, pairs, attributes):
    feeds = floats(x=shape) | {"at": np.int64(positions)} | floats(cos=(6, pairs), sin=(6, pairs))
    check(device, "RotaryEmbedding", feeds, **attributes)


def grouped_feeds(lengths, tokens, held, is_packed=False):
    batch, cache = len(lengths), (len(lengths), 2, held, 16)
    q, kv = (
        ((batch, tokens, 128), None) if is_packed else ((batch, tokens, 64), (batch, tokens, 32))
    )
    feeds = floats(q=q, k=kv, v=kv, keys=cache, values=cache)
    return feeds | {"lasts": np.int32(lengths) - 1, "total": np.array(max(lengths), "i4")}


@pytest.mark.parametrize(
    ("is_packed", "attributes"),
    [
        (False, {}),
        (True, {"do_rotary": 1, "scale": 0.1}),
        (False, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2, "softcap": 2.0}),
    ],
)
def test_group_query_attention_over_a_prompt_and_later_tokens(device, is_packed, attributes):
    tables = floats(cos=(12, 8), sin=(12, 8)) if "do_rotary" in attributes else {}
    steps = [([4, 4], 4, 0), ([5, 5], 1, 4), ([7], 3, 4), ([6, 3], 1, 5), ([6, 3], 1, 9)]
    runs = [grouped_feeds(*step, is_packed) | tables for step in steps]
    axes = dict.fromkeys("qkv", "bs") | dict.fromkeys(["keys", "values"], ("b", 2, "p"))
    attributes = attributes | {"num_heads": 4, "kv_num_heads": 2, "dynamic": axes | {"lasts": "b"}}
    model = node_model("GroupQueryAttention", runs[0], ["f4"] * 3, DOMAIN, **attributes)
    engine = quenchrt.build(model, precision="fp32", device=device)
    check_runs(engine, model, map(given, runs))
    with pytest.raises(quenchrt.Error, match="sequence length 7"):
        engine.run(given(runs[1]) | {"lasts": np.int32([4, 6])})


HEADS = {"num_heads": 4, "kv_num_heads": 2}
NO_POSITIONS = dict.fromkeys(["cos", "sin", "positions"])


def run_node(device, op_type, feeds, outputs=("f4",), **attributes):
    model = node_model(op_type, feeds, outputs, DOMAIN, **attributes)
    return list(quenchrt.build(model, "fp32", device=device).run(given(feeds)).values())


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("step", [([4, 4], 4, 0), ([6, 3], 1, 5)])
@pytest.mark.parametrize(
    ("sinks", "attributes"),
    [((4,), {"local_window_size": 2}), ((4,), {"softcap": 2.0}), (None, {"smooth_softmax": 1})],
)
def test_attention_sinks(device, step, sinks, attributes):
    lengths, tokens, _ = step
    feeds = grouped_feeds(*step) | NO_POSITIONS
    feeds |= floats(bias=(2, 1, tokens, max(lengths)), sinks=sinks)
    check(device, "GroupQueryAttention", feeds, ["f4"] * 3, **HEADS, **attributes)


def test_queries_and_keys_are_normalized_before_they_are_turned(device):
    """ONNX Runtime does that in the node only on a GPU."""
    feeds = grouped_feeds([7], 3, 4) | floats(cos=(12, 8), sin=(12, 8))
    gains = floats(q_gain=(16,), k_gain=(16,))
    attributes = HEADS | {"do_rotary": 1}
    skipped = dict.fromkeys(["positions", "bias", "sinks", "k_scale", "v_scale"])
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
    all_feeds = feeds | skipped | gains
    got = run_node(device, "GroupQueryAttention", all_feeds, ["f4"] * 3, **attributes, **epsilons)
    for name, epsilon in ("q", 0.5), ("k", 0.1):
        heads = {"x": feeds[name].reshape(-1, 16), "gain": gains[f"{name}_gain"]}
        unit = by_onnxruntime("SimplifiedLayerNormalization", heads, epsilon=epsilon)
        feeds[name] = unit.reshape(feeds[name].shape)
    plain = node_model("GroupQueryAttention", feeds, ["f4"] * 3, DOMAIN, **attributes)
    for mine, expected in zip(got, session_as_written(plain).run(None, feeds), strict=True):
        assert_close(mine, expected)


@pytest.mark.parametrize("step", [([4], 4, 4), ([5, 5], 1, 5)])
def test_a_layer_that_only_reads_a_cache(device, step):
    pytest.importorskip("onnxruntime", "1.32")
    nothing = (len(step[0]), 0, 32)
    feeds = grouped_feeds(*step) | floats(k=nothing, v=nothing, cos=(12, 8), sin=(12, 8))
    check(device, "GroupQueryAttention", feeds, ["f4"] * 3, do_rotary=1, **HEADS)


@pytest.mark.parametrize(
    ("capacity", "batch", "steps"),
    [(3, 1, [2, 1, 1, 5, 1]), (5, 2, [9, 1, 1, 1, 1]), (0, 1, [4, 1])],
)
def test_a_sliding_cache(device, capacity, batch, steps):
    """Each side keeps its own cache. Ours may start empty, or full of anything."""
    pytest.importorskip("onnxruntime", "1.32")
    window, total = 3, 0
    extras = floats(cos=(16, 8), sin=(16, 8), positions=None, bias=None, sinks=(4,))
    axes = dict.fromkeys("qkv", (batch, "s")) | dict.fromkeys(["keys", "values"], (batch, 2, "p"))
    attributes = HEADS | {"do_rotary": 1, "local_window_size": window, "sliding_window_cache": 1}
    first = grouped_feeds([1] * batch, 1, 0) | extras
    model = node_model("GroupQueryAttention", first, ["f4"] * 3, DOMAIN, dynamic=axes, **attributes)
    engine, session = quenchrt.build(model, "fp32", device=device), session_as_written(model)
    ours = [np.full((batch, 2, capacity, 16), np.nan, "f4")] * 2
    theirs = [np.zeros((batch, 2, max(capacity, window), 16), "f4")] * 2
    for tokens in steps:
        total += tokens
        feeds = given(grouped_feeds([total] * batch, tokens, 0) | extras)
        feeds |= {name: normal(*feeds[name].shape, seed=total + ord(name)) for name in "qkv"}
        got, *ours = engine.run(feeds | {"keys": ours[0], "values": ours[1]}).values()
        expected, *theirs = session.run(None, feeds | {"keys": theirs[0], "values": theirs[1]})
        assert_close(got, expected)
        for mine, other in zip(ours, theirs, strict=True):
            assert_close(mine[:, :, : min(total, window)], other[:, :, : min(total, window)])
    with pytest.raises(quenchrt.Error, match=f"sequence length {total}"):
        engine.run(feeds)  # Its past is empty.


def test_the_scores_of_multi_head_attention(device):
    feeds = floats(q=(2, 3, 8), k=(2, 5, 8), v=(2, 5, 8), bias=None, mask=None, added=(2, 1, 3, 5))
    check(device, "MultiHeadAttention", feeds, ["f4"] * 4, num_heads=2)


@pytest.mark.parametrize(
    ("op_type", "feeds", "attributes"),
    [
        ("Attention", floats(x=(2, 5, 6), w=(6, 24), b=(24,)) | {"mask": MASKS["keys"]}, {}),
        ("MultiHeadAttention", floats(q=(2, 3, 8), k=(2, 5, 8), v=(2, 5, 8)), {}),
        ("GroupQueryAttention", grouped_feeds([7], 3, 4), HEADS),
        (
            "GroupQueryAttention",
            grouped_feeds([7], 3, 4) | NO_POSITIONS | floats(bias=None, sinks=(4,)),
            HEADS,
        ),
    ],
)
def test_attention_is_one_step(op_type, feeds, attributes):
    model = node_model(op_type, feeds, ["f4"], DOMAIN, **{"num_heads": 2} | attributes)
    steps = quenchrt.build(model, device="cpu").inspect()["steps"]
    assert [step["kind"] for step in steps].count("attention") == 1


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 32), {"mrope_section": [2, 3, 3], "num_heads": 2}),
        ((2, 2, 3, 16), {"mrope_section": [5, 2, 1], "mrope_layout": 1, "interleaved": 1}),
        (
            (2, 3, 48),
            {"mrope_section": [4, 0, 4], "num_heads": 2, "rotary_embedding_dim": 16, "scale": 0.5},
        ),
    ],
)
def test_multimodal_rotary_embedding(device, shape, attributes):
    pytest.importorskip("onnxruntime", "1.32")
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 3))
    feeds = floats(x=shape) | {"at": positions} | floats(cos=(9, 8), sin=(9, 8))
    check(device, "MRotaryEmbedding", feeds, **attributes)


@pytest.mark.parametrize(
    ("op_type", "feeds", "outputs", "attributes"),
    [
        (
            "CausalConvWithState",
            floats(x=(2, 6, 5), w=(6, 1, 3), bias=(6,), state=(2, 6, 4)),
            2,
            {"activation": "silu", "dilation": 2},
        ),
        (
            "LinearAttention",
            floats(
                q=(2, 3, 8),
                k=(2, 3, 8),
                v=(2, 3, 12),
                state=(2, 4, 4, 3),
                decay=(2, 3, 4),
                beta=(2, 3, 4),
            ),
            2,
            {"q_num_heads": 2, "kv_num_heads": 4},
        ),
        (
            "LinearAttention",
            floats(q=(2, 3, 16), k=(2, 3, 8), v=(2, 3, 6)),
            2,
            {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "linear", "scale": 0.3},
        ),
        ("LinearAttentionGate", floats(a=(2, 3, 4), bias=(4,), scale=(4,), b=(2, 3, 4)), 2, {}),
        ("GatedRMSNorm", floats(x=(2, 3, 8), gain=(4,), gate=(2, 3, 8)), 1, {"epsilon": 0.1}),
        ("GatedRMSNorm", floats(x=(3, 8), gain=(8,), gate=(3, 8)), 1, {"activation": "sigmoid"}),
        ("GatedAdd", floats(x=(2, 3, 8), y=(2, 3, 8), gate=(2, 3, 1)), 1, {}),
    ],
)
def test_layers_of_hybrid_models(device, op_type, feeds, outputs, attributes):
    pytest.importorskip("onnxruntime", "1.32")
    check(device, op_type, feeds, ["f4"] * outputs, **attributes)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702}


def expert_feeds(width):
    feeds = floats(x=(2, 3, 32), logits=(6, 4), up=(4, width, 32), up_bias=(4, width))
    return feeds | floats(down=(4, 32, 64), down_bias=(4, 32)) | {"x": feeds["x"] / 4}


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu", "k": 1},
        {"activation_type": "gelu", "k": 2},
        {"activation_type": "silu", "k": 3, "normalize_routing_weights": 1},
        SWIGLU | {"k": 2, "activation_beta": 1.0, "swiglu_limit": 2.0},
    ],
)
def test_mixture_of_experts(device, attributes):
    check(device, "MoE", expert_feeds(128 if "swiglu_fusion" in attributes else 64), **attributes)


def test_gates_may_come_before_what_they_multiply(device):
    feeds = expert_feeds(128)
    model = node_model("MoE", feeds, ["f4"], DOMAIN, k=2, **SWIGLU)
    (expected,) = session_as_written(model).run(None, feeds)
    for name in "up", "up_bias":
        feeds[name] = np.concatenate([feeds[name][:, ::2], feeds[name][:, 1::2]], 1)
    assert_close(run_node(device, "MoE", feeds, k=2, **SWIGLU | {"swiglu_fusion": 2})[0], expected)


def quantized_expert_feeds(bits, block):
    feeds = floats(x=(2, 3, 32), logits=(6, 4))
    for name, outputs, inputs in ("up", 128, 32), ("down", 32, 64):
        shape = (4, outputs, inputs * bits // 8)
        feeds[name] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        blocks = [inputs // block] if block else []
        feeds[f"{name}_scales"] = normal(4, outputs, *blocks) / 2**bits
        feeds[f"{name}_bias"] = normal(4, outputs)
    return feeds


@pytest.mark.parametrize(("bits", "block"), [(4, 0), (4, 16), (8, 0)])
def test_quantized_experts(device, bits, block):
    attributes = SWIGLU | {"k": 2, "normalize_routing_weights": 1}
    attributes |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    check(device, "QMoE", quantized_expert_feeds(bits, block), **attributes)


def test_pooling_with_the_channels_last(device):
    feeds = {"x": np.random.default_rng(0).integers(-128, 128, (2, 7, 6, 3), np.int8)}
    check(device, "NhwcMaxPool", feeds, ["i1"], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    check(device, "NhwcMaxPool", feeds, ["i1"], kernel_shape=[3, 3], pads=[1, 0, 1, 2])


# ONNX Runtime runs these only on a GPU, so PyTorch is their judge.


def tensors(feeds):
    return map(torch.from_numpy, feeds.values())


def test_the_biases_of_diffusion_transformers(device):
    feeds = floats(x=(2, 3, 8), bias=(8,), skip=(2, 3, 8))
    x, bias, skip = tensors(feeds)
    assert_close(run_node(device, "BiasAdd", feeds)[0], (x + bias + skip).numpy())
    del feeds["skip"]
    left, right = (x + bias).chunk(2, -1)
    assert_close(run_node(device, "BiasSplitGelu", feeds)[0], (left * F.gelu(right)).numpy())


def test_a_product_with_its_gelu(device):
    feeds = floats(x=(2, 3, 8), w=(8, 5), bias=(5,))
    x, w, bias = tensors(feeds)
    expected = F.gelu(x @ w + bias, approximate="tanh")
    assert_close(run_node(device, "GemmFastGelu", feeds)[0], expected.numpy())


@pytest.mark.parametrize("skip_shape", [(2, 6), (2, 1, 1, 6), (2, 4, 5, 6)])
def test_group_norms(device, skip_shape):
    feeds = floats(x=(2, 4, 5, 6), gain=(6,), shift=(6,), skip=skip_shape, bias=(6,))
    x, gain, shift, skip, bias = tensors(feeds)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    planes = total.permute(0, 3, 1, 2).contiguous()
    expected = F.group_norm(planes, 3, gain, shift, 0.1)
    options = {"groups": 3, "epsilon": 0.1}
    y, summed = run_node(device, "SkipGroupNorm", feeds, ["f4"] * 2, activation=1, **options)
    assert_close(summed, total.numpy())
    assert_close(y, F.silu(expected).permute(0, 2, 3, 1).numpy())
    plain = {"x": planes.numpy(), "gain": feeds["gain"], "shift": feeds["shift"]}
    (y,) = run_node(device, "GroupNorm", plain, activation=0, channels_last=0, **options)
    assert_close(y, expected.numpy())


@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_relative_position_bias(device, is_bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    table, places = normal(32, 3), torch.arange(150)
    buckets = T5Attention._relative_position_bucket(places - places[:, None], is_bidirectional)
    expected = table[buckets].transpose(2, 0, 1)[None]
    length = np.array(150)
    feeds = {"table": table.T.reshape(32, 3), "queries": length, "keys": length}
    options = {"max_distance": 128, "is_bidirectional": is_bidirectional}
    (got,) = run_node(device, "RelativePositionBias", feeds, **options)
    seen = np.asarray if is_bidirectional else np.tril  # A decoder masks the later keys.
    assert_close(seen(got), seen(expected))


def in_half(feeds):
    return {name: x.astype("f2") if x.dtype == "f4" else x for name, x in feeds.items()}


@pytest.mark.parametrize(
    ("op_type", "feeds", "attributes", "message"),
    [
        (
            "GroupQueryAttention",
            grouped_feeds([4], 4, 0),
            HEADS | {"qk_output": 1},
            "qk_output is not supported",
        ),
        (
            "GroupQueryAttention",
            grouped_feeds([4], 4, 0) | NO_POSITIONS | floats(bias=None, sinks=None, k_scale=(1,)),
            HEADS,
            "input 12 is not supported",
        ),
        (
            "GroupQueryAttention",
            grouped_feeds([4], 4, 0) | floats(k=(1, 2, 32), v=(1, 2, 32)),
            HEADS,
            "a key and a value for each query",
        ),
        ("MoE", expert_feeds(64), {"use_sparse_mixer": 1}, "use_sparse_mixer is not supported"),
        ("MoE", expert_feeds(64), {"k": 5}, "at least k experts"),
        ("QMoE", quantized_expert_feeds(4, 0), SWIGLU | {"quant_type": "fp4"}, "one of int"),
        ("QMoE", in_half(quantized_expert_feeds(4, 0)), SWIGLU, "weights_prepacked=0"),
        (
            "GroupNorm",
            floats(x=(1, 2, 2, 4), gain=(4,), shift=(4,)),
            {"groups": 2, "activation": 2},
            "activation must be 0",
        ),
    ],
)
def test_options_that_are_not_written_are_refused(op_type, feeds, attributes, message):
    with pytest.raises(quenchrt.Error, match=message):
        quenchrt.build(node_model(op_type, feeds, ["f4"], DOMAIN, **attributes), device="cpu")
