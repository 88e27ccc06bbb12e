"""A decoder's rotary embeddings and KV caches on a GPU. PyTorch or ONNX Runtime is the judge."""

import io
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper, parser
from torch import nn

import quenchrt

WIDTH = 96
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def rotate_half(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * torch.cat([sin, sin], -1)


def two_halves(x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def interleaved(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def every_two(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    cos, sin = (torch.stack([table, table], -1).flatten(-2) for table in (cos, sin))
    return x * cos + turned * sin


def partly(rotate):
    def rotate_first_quarter(x, cos, sin):
        count = x.shape[-1] // 4
        first = rotate(x[..., :count], cos[:, : count // 2], sin[:, : count // 2])
        return torch.cat([first, x[..., count:]], -1)

    return rotate_first_quarter


class Layer(nn.Module):
    def __init__(self, rotate, heads, key_heads, size):
        super().__init__()
        self.rotate, self.size, self.sharing = rotate, size, heads // key_heads
        self.projections = nn.ModuleList(
            nn.Linear(WIDTH, count * size) for count in (heads, key_heads, key_heads)
        )

    def forward(self, x, cos, sin, mask, past_k, past_v):
        q, k, v = (f(x).unflatten(2, (-1, self.size)).transpose(1, 2) for f in self.projections)
        q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        shared = (t[:, :, None].expand(-1, -1, self.sharing, -1, -1).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(q, *shared, mask), k, v


def feeds_for(layer, dtype, tokens, past):
    key_heads = layer.projections[1].out_features // layer.size
    angles = 6 * torch.rand(tokens, layer.size // 2)
    feeds = {"x": 3 * torch.randn(2, tokens, WIDTH), "cos": angles.cos(), "sin": angles.sin()}
    is_padding = torch.arange(past + tokens) < torch.tensor([0, past // 2]).view(2, 1, 1, 1)
    feeds["mask"] = is_padding * torch.finfo(dtype).min
    for name in ("past_k", "past_v"):
        feeds[name] = torch.randn(2, key_heads, past, layer.size)
    return {name: x.to("cuda", dtype) for name, x in feeds.items()}


def exported(layer, dtype, tokens, past):
    feeds, file = feeds_for(layer, dtype, tokens, past), io.BytesIO()
    torch.onnx.export(
        layer.to("cuda", dtype),
        tuple(feeds.values()),
        file,
        input_names=list(feeds),
        output_names=["y", "present_k", "present_v"],
        dynamic_axes={"past_k": {2: "past"}, "past_v": {2: "past"}, "mask": {3: "all"}},
        opset_version=17,
        dynamo=False,
    )
    return file.getvalue()


def error_of(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


# The rotation, heads, key heads, head size, type, new tokens and cached ones.
CASES = {
    "rotate half": (rotate_half, 4, 2, 128, torch.float16, 1, 2047),
    "two halves": (two_halves, 14, 2, 64, torch.bfloat16, 1, 300),
    "interleaved": (interleaved, 6, 3, 80, torch.float16, 3, 150),
    "every two": (every_two, 4, 4, 32, torch.float32, 1, 500),
    "partly": (partly(rotate_half), 8, 1, 256, torch.float16, 1, 6000),
    "partly interleaved": (partly(every_two), 4, 4, 96, torch.float16, 70, 20),
    "a prompt": (rotate_half, 4, 2, 64, torch.float16, 300, 20),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_rotary_embedding_is_no_kernel_and_steps_match(gpu, case, monkeypatch):
    *sizes, dtype, tokens, past = CASES[case]
    torch.manual_seed(0)
    layer = Layer(*sizes)
    model, shapes = exported(layer, dtype, tokens, past), {"past": (0, past, 4 * past)}
    layer.float()
    in_place = {"present_*": "past_*"}
    for tactic, state in product(
        ["attention#0", "attention#2", "attention rows#0"], [in_place, None]
    ):
        monkeypatch.setenv("QUENCH_TACTIC", tactic)
        engine = quenchrt.build(model, "fp32", shapes, "cuda", effort=0, state=state)
        for cached in (0, 17, past, 3 * past + 5):
            first = feeds_for(layer, dtype, tokens, cached)
            second = feeds_for(layer, dtype, tokens, cached + tokens)
            del second["past_k"], second["past_v"]
            y, *cache = layer(*(x.float() for x in first.values()))
            if state is None:
                actual, expected = engine.run(first).values(), [y, *cache]
            else:
                sequence = engine.sequence()
                actual = [sequence.run(feeds)["y"] for feeds in (first, second)]
                expected = [y, layer(*(x.float() for x in second.values()), *cache)[0]]
            assert max(map(error_of, actual, expected)) < TOLERANCES[dtype]

        if state is not None:
            steps = engine.inspect({name: x.shape for name, x in first.items()})["steps"]
            assert [step["kind"] for step in steps] == ["arguments", "matmul", "attention"]


GROUPED = """<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
    step (T[2,1,64] x, T[2,2,400,64] past_k, T[2,2,400,64] past_v, int32[2] last, int32 length)
        => (T[2,1,512] y, T[2,2,400,64] present_k, T[2,2,400,64] present_v) {
        qkv = MatMul(x, w)
        y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = 8, kv_num_heads = 2, do_rotary = 1>
            (qkv, , , past_k, past_v, last, length, cos, sin)
    }"""


def grouped_model(weights, dtype):
    model = parser.parse_model(GROUPED.replace("T[", "float[" if dtype == "f4" else "float16["))
    for name, weight in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(dtype), name))
    return model.SerializeToString()


def test_group_query_attention_skips_its_padding_and_can_be_refitted(gpu):
    random = np.random.default_rng(0)
    x, *cache, old, new = (
        random.standard_normal(shape).astype("f2")
        for shape in [(2, 1, 64), (2, 2, 400, 64), (2, 2, 400, 64), (64, 768), (64, 768)]
    )
    angles = 6 * random.random((400, 32))
    tables = {"cos": np.cos(angles).astype("f2"), "sin": np.sin(angles).astype("f2")}
    floats = {"x": x / 8, "past_k": cache[0], "past_v": cache[1]}
    lengths = {"last": np.array([70, 333], "i4"), "length": np.array(334, "i4")}
    judge = onnxruntime.InferenceSession(grouped_model(tables | {"w": new}, "f4"))
    (expected,) = judge.run(["y"], {name: x.astype("f4") for name, x in floats.items()} | lengths)
    for array in cache:
        array[0, :, 71:] = np.nan

    engine = quenchrt.build(grouped_model(tables | {"w": old}, "f2"), "fp16", device=gpu, effort=0)
    engine.refit({"w": new})
    y = engine.run(floats | lengths)["y"]

    assert np.linalg.norm(y - expected) < 3e-3 * np.linalg.norm(expected)
