"""What ONNX Runtime's quantizers write, judged by ONNX Runtime.

Signed weights keep to 7 bits, since its sums of unsigned times signed bytes saturate without VNNI.
"""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    HQQWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)
from small_models import check_runs, node_model, normal, session_as_written, to_array, to_model

import quenchrt

DOMAIN = "com.microsoft"


def float_model(graph, **constants):
    model = onnx.load_from_string(to_model(graph, opset=21, **constants))
    model.opset_import.add(domain=DOMAIN, version=1)
    for i, node in enumerate(model.graph.node):
        node.name = f"node{i}"
    return model


def check_file(device, model, feeds, op_types, tolerance=1e-4):
    assert set(op_types) <= {node.op_type for node in model.graph.node if node.domain == DOMAIN}
    data = model.SerializeToString()
    check_runs(quenchrt.build(data, "fp32", device=device), data, [feeds], tolerance)


def assert_nearly_all_equal(got, expected, step):
    """A value on the edge between two codes may get either."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    steps = np.abs(got.astype(np.float64) - expected) / step
    assert steps.max() < 1.01
    assert (steps > 0.01).mean() <= 0.02


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


# A mean of nine codes is never a tie, which the order of a sum would decide.
CNN = """(float[4,3,8,8] x, bool[4,8,8,8] keep) => (float[4,16] y) {
    features = Conv<pads=[1,1,1,1]>(x, filters, offsets)
    leaky = LeakyRelu<alpha=0.1>(features)
    gate = Sigmoid(features)
    gated = Mul(leaky, gate)
    total = Add(gated, features)
    chosen = Where(keep, total, leaky)
    both = Concat<axis=1>(chosen, gate)
    pooled = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(
        both)
    means = GlobalAveragePool(pooled)
    flat = Flatten(means)
    scores = Gemm<transB=1>(flat, classes, bias)
    y = Softmax(scores)
}"""
QLINEAR = "LeakyRelu Sigmoid Mul Add Where Concat AveragePool GlobalAveragePool Softmax"


@pytest.mark.parametrize(
    ("options", "op_types"),
    [
        (
            {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
            ["QGemm", *(f"QLinear{name}" for name in QLINEAR.split())],
        ),
        (
            {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt4},
            ["QuantizeLinear", "DequantizeLinear"],
        ),
    ],
)
def test_static_quantizer(device, tmp_path, options, op_types):
    weights = {"filters": normal(8, 3, 3, 3) / 3, "classes": normal(16, 16)}
    model = float_model(CNN, offsets=normal(8), bias=normal(16), **weights)
    feeds = {"x": normal(4, 3, 8, 8), "keep": normal(4, 8, 8, 8) > 0}
    path = tmp_path / "static.onnx"
    extra = {"UseQDQContribOps": True, "ForceQuantizeNoInputCheck": True}
    options = options | {"per_channel": True, "reduce_range": True, "extra_options": extra}
    quantization.quantize_static(model, path, Samples(feeds), **options)
    assert set(op_types) <= {n.op_type for n in onnx.load(path).graph.node if n.domain == DOMAIN}
    (expected,) = session_as_written(path).run(None, feeds)
    got = quenchrt.build(path, "fp32", device=device).run(feeds)["y"]
    assert_nearly_all_equal(got, expected, 1 / 255)


def dynamically_quantized(model, folder, per_channel):
    path = folder / "dynamic.onnx"
    quantization.quantize_dynamic(
        model,
        path,
        weight_type=QuantType.QInt8 if per_channel else QuantType.QUInt8,
        per_channel=per_channel,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    return onnx.load(path)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantizer_on_an_encoder(device, tmp_path, per_channel):
    model = float_model(
        """(int32[B,T] ids, int32[B,T] kinds, int32[B,T] mask) => (float[B,T,16] y) {
            x, lengths = com.microsoft.EmbedLayerNormalization(
                ids, kinds, words, places, segments, gain, shift, mask
            )
            y = com.microsoft.Attention<num_heads=2>(x, weights, bias, lengths)
        }""",
        words=normal(10, 16),
        places=normal(6, 16),
        segments=normal(2, 16),
        gain=normal(16),
        shift=normal(16, seed=1),
        weights=normal(16, 48) / 4,
        bias=normal(48),
    )
    ids = np.int32([[3, 9, 4, 0], [7, 7, 1, 2]])
    feeds = {"ids": ids, "kinds": ids % 2, "mask": np.int32(ids > 0)}
    quantized = dynamically_quantized(model, tmp_path, per_channel)
    check_file(device, quantized, feeds, ["QEmbedLayerNormalization", "QAttention"])


@pytest.mark.parametrize(
    ("per_channel", "direction", "count"), [(False, "forward", 1), (True, "bidirectional", 2)]
)
def test_dynamic_quantizer_on_an_lstm(device, tmp_path, per_channel, direction, count):
    model = float_model(
        f"""(float[T,2,6] x) => (float[T,{count},2,4] y, float[{count},2,4] h) {{
            y, h = LSTM<hidden_size=4, direction="{direction}">(x, w, r, b)
        }}""",
        w=normal(count, 16, 6),
        r=normal(count, 16, 4),
        b=normal(count, 32),
    )
    quantized = dynamically_quantized(model, tmp_path, per_channel)
    check_file(device, quantized, {"x": normal(5, 2, 6)}, ["DynamicQuantizeLSTM"])


def projection(dtype="float"):
    """Its inner size leaves the last block short, and the number of blocks odd."""
    weights = normal(72, 10).astype("f4" if dtype == "float" else "f2")
    return float_model(
        f"({dtype}[B,3,72] x) => ({dtype}[B,3,10] y) {{ y = MatMul(x, w) }}", w=weights
    )


@pytest.mark.parametrize(
    "config",
    [
        *(
            DefaultWeightOnlyQuantConfig(block_size=16, is_symmetric=symmetric, bits=bits)
            for bits in (2, 4, 8)
            for symmetric in (False, True)
        ),
        HQQWeightOnlyQuantConfig(block_size=32),
    ],
)
def test_nbits_quantizer(device, config):
    quantizer = MatMulNBitsQuantizer(projection(), bits=config.bits, algo_config=config)
    quantizer.process()
    check_file(device, quantizer.model.model, {"x": normal(2, 3, 72)}, ["MatMulNBits"])


def test_nbits_quantizer_on_a_half_model(device):
    quantizer = MatMulNBitsQuantizer(projection("float16"), block_size=32)
    quantizer.process()
    feeds = {"x": (normal(2, 3, 72) / 8).astype("f2")}
    check_file(device, quantizer.model.model, feeds, ["MatMulNBits"], 2e-3)


@pytest.mark.parametrize("quant_type", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bnb4_quantizer(device, quant_type):
    quantizer = MatMulBnb4Quantizer(projection(), quant_type, 32)
    quantizer.process()
    check_file(device, quantizer.model.model, {"x": normal(2, 3, 72)}, ["MatMulBnb4"], 1e-5)


@pytest.mark.parametrize(("symmetric", "axis"), [(True, 1), (False, 1), (False, 0)])
def test_nbits_quantizer_on_a_table(device, symmetric, axis):
    graph = "(int64[2,2] ids) => (float[2,2,40] y) { y = Gather(table, ids) }"
    quantizer = MatMulNBitsQuantizer(
        float_model(graph, table=normal(21, 40)),
        block_size=16,
        is_symmetric=symmetric,
        op_types_to_quantize=("Gather",),
        quant_axes=(("Gather", axis),),
    )
    quantizer.process()
    check_file(device, quantizer.model.model, {"ids": [[0, 20], [-3, 7]]}, ["GatherBlockQuantized"])


# Single nodes, for what the optimizer and the GenAI builder write, and for the rarer options.


def codes(dtype, *shape, seed=0):
    low, high = (0, 256) if dtype == "u1" else (-64, 64)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return (np.abs(normal(*shape)) + 1) / 100


def one_node(op_type, inputs, outputs, **attributes):
    """Only the first input is fed."""
    feeds = {f"x{i}": None if x is None else to_array(x) for i, x in enumerate(inputs)}
    attributes.setdefault("constants", list(feeds)[1:])
    fed = {k: x for k, x in feeds.items() if x is not None and k not in attributes["constants"]}
    return node_model(op_type, feeds, outputs, DOMAIN, **attributes), fed


def check_node(device, op_type, inputs, outputs=("f4",), **attributes):
    model, feeds = one_node(op_type, inputs, outputs, **attributes)
    engine = quenchrt.build(model, "fp32", device=device)
    if outputs[0] == "f4":
        check_runs(engine, model, [feeds])
    else:
        (expected,) = session_as_written(model).run(None, feeds)
        assert_nearly_all_equal(engine.run(feeds)["y0"], expected, 1)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_qlinear_options(device, dtype):
    zero = np.array(21, dtype)
    x = [codes(dtype, 2, 6, 7, 8), 0.0317, zero]
    result = [0.0291, zero]

    def check(op_type, inputs, **attributes):
        check_node(device, op_type, inputs, [dtype], **attributes)

    check("QLinearAdd", [*x, codes(dtype, 7, 1), 0.0113, zero, 0.0471])
    check("QLinearMul", [*x, codes(dtype, 8), 0.0113, zero, *result])
    check("QLinearGlobalAveragePool", x + result, channels_last=1)
    check("QLinearAveragePool", x + result, channels_last=1, kernel_shape=[3, 2], ceil_mode=1)
    window = {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "count_include_pad": 1}
    check("QLinearAveragePool", x + result, **window)
    least = np.array(np.iinfo(dtype).min, dtype)
    for opset in (11, 13):
        check("QLinearSoftmax", [*x, 1 / 256, least], opset=opset, axis=2)
    weights = [codes("i1", 4, 8, 3, 3), scales(4) / 8, np.int8(0)]
    check("QLinearConv", [*x, *weights, *result, np.int32([9, -900, 0, 70])], channels_last=1)


def test_products_with_float_results(device):
    a, b, zero = codes("u1", 2, 3, 20), codes("u1", 20, 6), np.uint8(100)
    columns, zeros, bias = scales(6), codes("u1", 6), normal(6)
    check_node(device, "MatMulIntegerToFloat", [a, b, 0.02, columns, zero, zeros, bias])
    check_node(device, "MatMulIntegerToFloat", [a, codes("i1", 2, 20, 6), 0.02, 0.03])
    check_node(device, "DynamicQuantizeMatMul", [normal(2, 3, 20), b, columns, zeros, bias])
    check_node(device, "DynamicQuantizeMatMul", [np.zeros((3, 20), "f4"), codes("i1", 20, 6), 0.03])
    inputs = [a[0].T.copy(), 0.02, zero, b, columns, zeros, np.int32([[500], [-70], [3]])]
    check_node(device, "QGemm", inputs, transA=1, alpha=0.5)


def test_causal_quantized_attention_with_a_past(device):
    x, weights, past = codes("u1", 2, 2, 8), codes("i1", 8, 24), normal(2, 2, 2, 3, 4)
    inputs = [x, weights, normal(24), 0.01, 0.02, None, np.uint8(120), np.int8(0), past]
    check_node(device, "QAttention", inputs, ["f4", "f4"], num_heads=2, unidirectional=1)


NBITS = [normal(3, 48), codes("u1", 5, 3, 8), scales(5, 3)]
SIZES = {"K": 48, "N": 5, "block_size": 16}


def test_nbits_with_a_bias_or_with_shuffled_blocks(device):
    check_node(device, "MatMulNBits", [*NBITS, None, None, normal(5)], **SIZES)
    groups = np.int32(np.random.default_rng(0).permutation(48) // 16)
    check_node(device, "MatMulNBits", [*NBITS, normal(5, 3) + 8, groups], **SIZES)


def test_nbits_with_its_weights_left_out(device):
    pytest.importorskip("onnxruntime", "1.32")
    inputs = [NBITS[0], codes("u1", 0, 3, 8), scales(0, 3), None, None, normal(5)]
    check_node(device, "MatMulNBits", inputs, **SIZES)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_packed_tables(device, bits, has_zeros):
    pytest.importorskip("onnxruntime", "1.32")
    zeros = codes("u1", 7, -(-3 * bits // 8)) if has_zeros else None
    inputs = [codes("u1", 7, 6 * bits), np.int32([[6, 0, -2], [7, -8, 3]]), scales(7, 3), zeros]
    constants = ["x0", "x2", "x3"]
    check_node(
        device, "GatherBlockQuantized", inputs, constants=constants, bits=bits, block_size=16
    )


def test_a_table_of_fp8_with_one_scale(device):
    pytest.importorskip("onnxruntime", "1.32")
    inputs = [normal(7, 20).astype(ml_dtypes.float8_e4m3fn), [6, 1], scales(1, 1)]
    check_node(device, "GatherBlockQuantized", inputs, constants=["x0", "x2"], block_size=0)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"bits": 3}, "3 bits are not supported"),
        ({"weight_prepacked": 1}, "without prepacking"),
        ({"block_size": 0}, "block_size must be a positive"),
        ({"N": 6}, "number of elements"),
    ],
)
def test_nbits_that_cannot_be_read_is_refused(attributes, message):
    model, _ = one_node("MatMulNBits", NBITS, ["f4"], **SIZES | attributes)
    with pytest.raises(quenchrt.Error, match=message):
        quenchrt.build(model, device="cpu")


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_a_half_quotient_is_rounded_only_to_its_code(device, dtype):
    """ModelOpt's files are in half by default."""
    graph = """(float16[4096] x) => (float16[4096] y) {
        codes = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(codes, scale, zero)
    }"""
    model = to_model(graph, opset=21, scale=np.float16(0.0313), zero=np.zeros((), dtype))
    feeds = {"x": normal(4096).astype("f2")}
    check_runs(quenchrt.build(model, "fp32", device=device), model, [feeds], 1e-3)
