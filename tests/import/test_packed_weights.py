"""Weights of 4 and 8 bits with block scales stay packed. ONNX Runtime judges the results."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from small_models import normal, session_as_written, to_model

import quenchrt

TOLERANCES = {"fp32": 2e-6, "tf32": 1e-3, "fp16": 2e-3, "bf16": 1.5e-2}


class Layers:
    """Nodes in ONNX's text syntax, and the weights that they name."""

    def __init__(self, seed=0):
        self.random, self.constants = np.random.default_rng(seed), {}

    def keep(self, array):
        self.constants[f"w{len(self.constants)}"] = array
        return f"w{len(self.constants) - 1}"

    def scales(self, *shape):
        """Their powers of two differ between columns."""
        return np.float32(self.random.uniform(-1, 1, shape) ** 3 / 32)

    def nbits(self, x, k, n, bits=4, block=32, zeros=None, unit=1):
        blocks = -(-k // block)
        codes = self.random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)
        operands = [x, self.keep(codes), self.keep(self.scales(n, blocks) * np.float32(unit))]
        if zeros == "codes":
            shape = n, -(-blocks * bits // 8)
            operands.append(self.keep(self.random.integers(0, 256, shape, np.uint8)))
        elif zeros == "floats":
            operands.append(self.keep(np.float32(self.random.uniform(5, 10, (n, blocks)))))
        sizes = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}"
        return f"com.microsoft.MatMulNBits<{sizes}>({', '.join(operands)})"

    def dequantized(self, shape, dtype, axis, block, has_zeros):
        limits = ml_dtypes.iinfo(dtype)
        blocks = [-(-size // block) if i == axis else size for i, size in enumerate(shape)]
        codes, zeros = (
            self.random.integers(limits.min, limits.max + 1, size).astype(dtype)
            for size in (shape, blocks)
        )
        operands = map(self.keep, [codes, self.scales(*blocks), zeros][: 2 + has_zeros])
        return f"DequantizeLinear<axis = {axis}, block_size = {block}>({', '.join(operands)})"

    def model(self, k, body):
        graph = f"(float[rows,{k}] x) => (float[rows,columns] y) {{ {body} }}"
        model = onnx.load_from_string(to_model(graph, opset=21, **self.constants))
        model.opset_import.add(domain="com.microsoft", version=1)
        return model.SerializeToString()


def check(engine, model, counts=(1, 2, 3, 70), precision="fp32"):
    session = session_as_written(model)
    for rows in counts:
        feeds = {"x": normal(rows, session.get_inputs()[0].shape[1])}
        (expected,) = session.run(None, feeds)
        error = np.linalg.norm(np.float64(engine.run(feeds)["y"]) - expected)
        assert error <= TOLERANCES[precision] * np.linalg.norm(np.float64(expected)), rows


def build(model, device, precision="fp32"):
    """With kernels for one row, for a few and for many."""
    return quenchrt.build(model, precision, {"rows": (1, 4, 70)}, device, effort=0)


def products(engine):
    """For each, whether its weights are packed."""
    tactics = [step["tactic"] for step in engine.inspect()["steps"] if step["kind"] == "matmul"]
    return [tactic.startswith(("packed-", "4-bit", "8-bit")) for tactic in tactics]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("k", "n", "bits", "block", "zeros"),
    [
        (512, 160, 4, 32, None),
        (328, 75, 4, 16, "codes"),
        (333, 130, 4, 128, "floats"),
        (576, 50, 8, 64, "codes"),
        (768, 90, 8, 256, None),
        (256, 100, 2, 32, None),
    ],
)
def test_nbits(device, precision, k, n, bits, block, zeros):
    layers = Layers()
    model = layers.model(k, f"y = {layers.nbits('x', k, n, bits, block, zeros)}")
    engine = build(model, device, precision)
    assert products(engine) == [True]
    check(engine, model, precision=precision)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "axis"),
    [
        (ml_dtypes.int4, 32, False, 0),
        (ml_dtypes.int4, 48, True, 1),
        (ml_dtypes.uint4, 64, True, 0),
        (ml_dtypes.uint4, 288, False, 1),
        (np.int8, 32, True, 0),
        (np.uint8, 16, False, 1),
    ],
)
def test_dequantize_linear(device, dtype, block, has_zeros, axis):
    layers = Layers()
    weights = layers.dequantized((100, 288) if axis else (288, 100), dtype, axis, block, has_zeros)
    model = layers.model(288, f"w = {weights} y = Gemm<transB = {axis}>(x, w)")
    engine = build(model, device)
    assert products(engine) == [True]
    check(engine, model)


def decoder_layer(layers, norm="SimplifiedLayerNormalization", value_bits=4):
    gains = [layers.keep(1 + normal(256, seed=i) / 2) for i in range(2)]
    body = f"""
        a = {norm}(x, {gains[0]})
        q = {layers.nbits("a", 256, 128)}
        k = {layers.nbits("a", 256, 64, block=64, zeros="codes")}
        v = {layers.nbits("a", 256, 64, value_bits, unit=16 / 2**value_bits)}
        mixed = Concat<axis = 1>(v, q, k)
        o = {layers.nbits("mixed", 256, 256)}
        h = Add(x, o)
        b = {norm}(h, {gains[1]})
        gate = {layers.nbits("b", 256, 320)}
        up = {layers.nbits("b", 256, 320)}
        open = Sigmoid(gate)
        silu = Mul(gate, open)
        gated = Mul(silu, up)
        down = {layers.nbits("gated", 320, 256)}
        y = Add(h, down)"""
    return layers.model(256, body)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("options", "count"), [({}, 4), ({"norm": "LayerNormalization"}, 4), ({"value_bits": 8}, 5)]
)
def test_products_are_merged_and_stay_packed(device, precision, options, count):
    model = decoder_layer(Layers(), **options)
    engine = build(model, device, precision)
    assert products(engine) == [True] * (count + (device == "cpu"))  # Gates pair on a GPU.
    check(engine, model, precision=precision)


def test_a_plan_loads_and_refits_packed(device):
    layers, others = Layers(), Layers(seed=1)
    models = [each.model(1024, f"y = {each.nbits('x', 1024, 512)}") for each in (layers, others)]
    engine = quenchrt.load(build(models[0], device).serialize(), device)
    assert engine.inspect()["weight_bytes"] < 0.7 * 1024 * 512
    check(engine, models[0])
    engine.refit(others.constants)
    check(engine, models[1], (1, 70, 300))  # The last is outside the profile.


@pytest.mark.parametrize("unit", [1e-7, 1e6])
def test_scales_that_half_cannot_hold(device, unit):
    layers = Layers()
    model = layers.model(256, f"y = {layers.nbits('x', 256, 64, unit=unit)}")
    check(build(model, device, "fp16"), model, precision="fp16")


def test_a_low_rank_update_leaves_them_packed(device):
    layers = Layers()
    body = f"""
        a = Relu(x)
        base = {layers.nbits("a", 128, 256)}
        thin = MatMul(a, {layers.keep(normal(128, 16) / 8)})
        open = Relu(thin)
        update = MatMul(open, {layers.keep(normal(16, 256) / 8)})
        y = Add(base, update)"""
    model = layers.model(128, body)
    engine = build(model, device)
    assert sorted(products(engine)) == [False, False, True]
    check(engine, model)


def test_the_log_names_weights_that_are_expanded(device, monkeypatch, capfd):
    monkeypatch.setenv("QUENCH_LOG", "info")
    layers = Layers()
    model = layers.model(
        120, f"w = {layers.dequantized((120, 64), np.int8, 0, 24, False)} y = MatMul(x, w)"
    )
    engine = build(model, device)
    assert "its weights are expanded" in capfd.readouterr().err
    assert products(engine) == [False]
    check(engine, model)
