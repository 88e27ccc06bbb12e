"""ModelOpt's spellings, judged by their formulas over the roundings of ml_dtypes."""

import numpy as np
import pytest
from ml_dtypes import finfo, float4_e2m1fn, float8_e4m3fn, int4
from small_models import normal, to_model

import quenchrt


def run(device, graph, x, precision="fp32", **constants):
    model = to_model(graph, opset=17, **constants)
    return quenchrt.build(model, precision, device=device).run({"x": x})


def rounded(x, dtype):
    largest = float(finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


def activations():
    """Rows of very different sizes, and a block of zeros."""
    x = normal(2, 3, 64) * np.float32([[1e-3], [1], [300]])
    x[0, 1, :32] = 0
    return x


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_fp8(device, name, dtype):
    graph = f"""({name}[2,3,64] x) => ({name}[2,3,64] y, {name}[4] w) {{
        codes = trt.TRT_FP8QuantizeLinear(x, scale)
        y = trt.TRT_FP8DequantizeLinear(codes, scale)
        w = trt.TRT_FP8DequantizeLinear(bytes, scale)
    }}"""
    x, scale, w = activations().astype(dtype), dtype(0.7), np.float32([-448, 0.125, 0, 3.5])
    got = run(device, graph, x, scale=scale, bytes=w.astype(float8_e4m3fn).view(np.uint8))
    np.testing.assert_array_equal(got["y"], dtype(rounded(x / scale, float8_e4m3fn) * scale))
    np.testing.assert_array_equal(got["w"], dtype(w * scale))


@pytest.mark.parametrize(
    "node",
    [
        "trt.DequantizeLinear<axis=0, block_size=16>",
        "trt.DequantizeLinear<axis=-1, block_size=16>",
        "trt.TRT_INT4DequantizeLinear",
    ],
)
def test_int4_weights_have_blocks_where_the_shapes_say(device, node):
    graph = f"(float[3,32] x) => (float[3,6] y) {{ w = {node}(codes, scales) y = MatMul(x, w) }}"
    x, scales = normal(3, 32), np.abs(normal(2, 6))
    codes = np.random.default_rng(0).integers(-8, 8, (32, 6))
    got = run(device, graph, x, codes=codes.astype(int4), scales=scales)
    np.testing.assert_allclose(got["y"], x @ (codes * scales.repeat(16, 0)), 1e-5, 1e-4)


@pytest.mark.parametrize(("prefix", "most"), [("TRT_INT4", 7), ("", 127)])
def test_integer_pairs_are_signed(device, prefix, most):
    graph = f"""(float[2,3,64] x) => (float[2,3,64] y) {{
        codes = trt.{prefix}QuantizeLinear(x, scales)
        y = trt.{prefix}DequantizeLinear(codes, scales)
    }}"""
    x, scales = activations(), np.float32([0.3, 0.4, 0.5])
    expected = np.clip(np.round(x / scales[:, None]), -most - 1, most) * scales[:, None]
    np.testing.assert_array_equal(run(device, graph, x, scales=scales)["y"], expected)


def test_nvfp4(device):
    graph = """(float[B,3,64] x) => (float[B,3,64] y) {
        codes, fp8 = trt.TRT_FP4DynamicQuantize<axis=-1, block_size=16, scale_type=17>(x, unit)
        scales = trt.DequantizeLinear(fp8, unit)
        y = trt.DequantizeLinear<axis=-1, block_size=16>(codes, scales)
    }"""
    x, unit = activations(), np.float32(500 / 6 / 448)
    blocks = x.reshape(-1, 16)
    scales = rounded(np.abs(blocks).max(1, keepdims=True) / (6 * unit), float8_e4m3fn) * unit
    expected = rounded(blocks / np.where(scales == 0, 1, scales), float4_e2m1fn) * scales
    np.testing.assert_array_equal(run(device, graph, x, unit=unit)["y"], expected.reshape(x.shape))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_mxfp8(device, precision):
    graph = """(float[B,3,64] x) => (float16[B,3,64] y, uint8[B,3,2] scales) {
        codes, scales = trt.TRT_MXFP8DynamicQuantize<axis=-1, block_size=32, output_dtype=17>(x)
        y = trt.TRT_MXFP8DequantizeLinear<axis=-1, block_size=32, output_dtype=10>(codes, scales)
    }"""
    x = activations()
    x[1, 1, 0] = 448
    blocks = x.reshape(-1, 32).astype(np.float64)
    powers = np.ceil(np.log2(np.maximum(np.abs(blocks).max(1, keepdims=True) / 448, 2.0**-127)))
    expected = rounded(blocks / 2**powers, float8_e4m3fn) * 2**powers
    got = run(device, graph, x, precision)
    np.testing.assert_array_equal(got["scales"], powers.reshape(2, 3, 2) + 127)
    np.testing.assert_array_equal(got["y"], np.float16(expected.reshape(x.shape)))


@pytest.mark.parametrize(
    "node",
    [
        "TRT_FP4QDQ<block_size=16>(w)",
        "DequantizeLinear<axis=1, block_size=16>(w, scale)",
        "TRT_MXFP8DequantizeLinear<axis=-1, block_size=32>(w, scale)",
    ],
)
def test_an_unfinished_export_is_refused(node):
    graph = f"(float[2,32] x) => (float[2,32] y) {{ real = trt.{node} y = Add(x, real) }}"
    with pytest.raises(quenchrt.Error, match="export is unfinished"):
        run("cpu", graph, normal(2, 32), w=normal(2, 32), scale=1.0)
