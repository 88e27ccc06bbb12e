"""The operators of com.microsoft, judged by ONNX Runtime, which defines them."""

import numpy as np
import pytest
from small_models import check_runs, node_model, normal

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


def test_options_that_are_not_written_are_refused():
    feeds = grouped_feeds([4], 4, 0)
    heads = {"num_heads": 4, "kv_num_heads": 2}
    sink = floats(cos=None, sin=None, positions=None, bias=None, sink=(4,))
    for extra, flags, message in [
        ({}, {"smooth_softmax": 1}, "smooth_softmax"),
        (sink, {}, "input 11"),
    ]:
        model = node_model("GroupQueryAttention", feeds | extra, ["f4"], DOMAIN, **heads, **flags)
        with pytest.raises(quenchrt.Error, match=f"{message} is not supported"):
            quenchrt.build(model, device="cpu")
