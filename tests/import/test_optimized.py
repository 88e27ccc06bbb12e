"""Small whole models after ONNX Runtime's optimizers and quantizers, judged by ONNX Runtime."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_by_fusion
from small_models import check_runs, normal, session_as_written
from torch import nn
from torch.nn import functional as F

import quenchrt

WIDTH, HEADS, WORDS = 32, 2, 50


def export(module, feeds, axes):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, feeds.values())),
            file,
            input_names=list(feeds),
            dynamic_axes=dict.fromkeys(feeds, axes),
            opset_version=16,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def split_heads(x):
    return x.view(*x.shape[:2], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)


def attend(q, k, v, bias):
    scores = q @ k.transpose(-1, -2) / (WIDTH // HEADS) ** 0.5
    y = ((scores + bias).softmax(-1) @ v).permute(0, 2, 1, 3)
    return y.reshape(*y.shape[:2], WIDTH)


def linears(count, bias=True):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias) for _ in range(count))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(512, WIDTH)
        self.register_buffer("positions", torch.arange(512)[None])
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.layers = linears(6)

    def forward(self, ids, mask):
        *qkv, out, up, down = self.layers
        x = self.norms[0](self.words(ids) + self.places(self.positions[:, : ids.shape[1]]))
        bias = (1.0 - mask[:, None, None].float()) * -10000.0
        x = self.norms[1](out(attend(*(split_heads(layer(x)) for layer in qkv), bias)) + x)
        return self.norms[2](down(F.gelu(up(x))) + x)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, False)
        self.gains = nn.ParameterList(torch.rand(WIDTH) + 0.5 for _ in range(3))
        self.layers = linears(7, bias=False)

    def norm(self, i, x):
        return self.gains[i] * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def forward(self, ids, mask):
        *qkv, out, gate, up, down = self.layers
        places = torch.arange(ids.shape[1])
        angles = places[:, None].float() * 0.5 ** torch.arange(8).repeat(2)
        sees = (places <= places[:, None]) & (mask[:, None, None] > 0)
        x = self.words(ids)
        q, k, v = (split_heads(layer(self.norm(0, x))) for layer in qkv)
        q, k = (
            y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin()
            for y in (q, k)
        )
        x = x + out(attend(q, k, v, torch.where(sees, 0.0, -10000.0)))
        y = self.norm(1, x)
        return self.head(self.norm(2, x + down(F.silu(gate(y)) * up(y))))


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(0, WORDS, (batch, length))
    return {"ids": ids, "mask": np.int64(np.arange(length) < length - np.arange(batch)[:, None])}


def saved_by_a_session(model, path):
    """With the fusions that ONNX Runtime makes as it loads a model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def in_floats(model, _):
    return model


def in_bytes(model, path):
    # Seven bits, since ONNX Runtime's sums can saturate without VNNI.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, path, reduce_range=True, extra_options=extra)
    return onnx.load(path)


def in_four_bits(model, _):
    quantizer = MatMulNBitsQuantizer(model, block_size=16)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize(
    ("quantized", "product", "tolerance"),
    [
        (in_floats, "MatMul", 1e-5),
        (in_four_bits, "MatMulNBits", 1e-5),
        # An activation on the edge between two codes may get either.
        (in_bytes, "DynamicQuantizeMatMul", 1e-2),
    ],
)
@pytest.mark.parametrize(
    ("kind", "op_types"),
    [
        (Bert, {"SkipLayerNormalization"}),
        (Llama, {"SkipSimplifiedLayerNormalization", "QuickGelu"}),
    ],
)
def test_transformers(device, tmp_path, kind, op_types, quantized, product, tolerance):
    torch.manual_seed(0)
    model = export(kind(), sentences(2, 5), {0: "batch", 1: "length"})
    model = optimize_by_fusion(model, "bert", HEADS, WIDTH).model
    model.opset_import.add(domain="com.microsoft", version=1)
    model = saved_by_a_session(quantized(model, tmp_path / "bytes.onnx"), tmp_path / "last.onnx")
    found = {node.op_type for node in model.graph.node}
    assert op_types | {product} <= found
    assert kind is Llama or found & {"Attention", "QAttention"}

    engine = quenchrt.build(model, "fp32", device=device)
    assert Counter(step["kind"] for step in engine.inspect()["steps"])["attention"] == 1
    session = session_as_written(model.SerializeToString())
    for feeds in sentences(3, 9), sentences(1, 1):
        feeds = {x.name: feeds[x.name].astype(x.type[7:-1]) for x in session.get_inputs()}
        (expected,) = session.run(None, feeds)
        (got,) = engine.run(feeds).values()
        assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)


class UNetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 64, 3, 2, 1), nn.Conv2d(64, 8, (1, 3), groups=2)
        self.norm = nn.GroupNorm(32, 64)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.second(F.silu(self.norm(self.first(x))))


def test_a_block_of_a_unet(device):
    """ONNX Runtime runs the fused form only on a GPU, so it judges by the model as it was."""
    torch.manual_seed(0)
    feeds = {"x": normal(2, 4, 9, 8)}
    model = export(UNetBlock(), feeds, {0: "batch"})
    before = model.SerializeToString()
    fused = optimize_by_fusion(model, "unet").model
    assert {"GroupNorm", "NhwcConv"} <= {node.op_type for node in fused.graph.node}
    check_runs(quenchrt.build(fused, "fp32", device=device), before, [feeds])
