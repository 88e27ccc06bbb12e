"""INT8, from calibration and from a model's own quantization nodes."""

import numpy as np
import onnxruntime
import pytest
import torch
from tensorrt_script import Script, run

import quenchrt
from quenchrt import pytrt
from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

RANDOM = np.random.default_rng(0)
SHAPE = (16, 10, 10)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape, std=1.0):
    return (std * RANDOM.standard_normal(shape)).astype(np.float32)


BATCHES = [normal(1, *SHAPE) for _ in range(16)]
UNSEEN = normal(3, *SHAPE)


@pytest.fixture
def block(write_model):
    """A residual block and a classifier."""
    return write_model(
        """(float[n,16,10,10] x) => (float[n,64] y) {
            [stem] a = Conv<pads = [1,1,1,1]>(x, w1, bias)
            b = Relu(a)
            [inner] c = Conv<pads = [1,1,1,1]>(b, w2)
            d = BatchNormalization(c, gain, bias, bias, gain)
            e = Add(d, b)
            f = Relu(e)
            [shrink] g = Conv<strides = [2,2]>(f, w3, bias)
            h = Flatten(g)
            [classify] y = Gemm<transB = 1>(h, w4)
        }""",
        w1=normal(32, 16, 3, 3, std=0.1),
        w2=normal(32, 32, 3, 3, std=0.1),
        w3=normal(32, 32, 1, 1, std=0.2),
        w4=normal(64, 800, std=0.05),
        bias=normal(32, std=0.1),
        gain=RANDOM.uniform(0.5, 1.5, 32).astype(np.float32),
    )


def as_written(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def error(y, path):
    expected = as_written(path, UNSEEN)
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def product_precisions(plan, device="cpu"):
    steps = quenchrt.load(bytes(plan), device).profile({"x": UNSEEN})
    return [step["precision"] for step in steps if step["kind"] in ("conv", "matmul")]


@pytest.mark.parametrize("method", ["least-error", "entropy", "MinMax"])
def test_calibration_quantizes_every_product(block, device, method):
    engine = quenchrt.build(block, "int8", device=device, samples=BATCHES, calibration=method)
    y = engine.run({"x": UNSEEN})["y"]
    assert 1e-3 < error(y, block) < 4e-2
    assert product_precisions(engine.serialize(), device) == ["int8"] * 4
    loaded = quenchrt.load(engine.serialize(), device)
    np.testing.assert_array_equal(loaded.run({"x": UNSEEN})["y"], y)


def test_a_tolerance_takes_products_out_of_int8(block):
    engine = quenchrt.build(block, "int8", tolerance=1.4e-2, samples=BATCHES)
    assert max(quenchrt.check(engine, BATCHES).errors.values()) <= 1.4e-2
    assert set(product_precisions(engine.serialize())) == {"int8", "fp16"}


def test_calibration_leaves_harmful_and_trifling_layers_in_floats(write_model):
    """The offset takes nearly all of one tensor's 256 steps."""
    layers = "".join(f"t{i + 1} = Conv<pads = [1,1,1,1]>(t{i}, w)\n" for i in range(12))
    path = write_model(
        f"""(float[n,16,10,10] x) => (float[n,16,1,1] y) {{
            lifted = Add(x, offset)
            t0 = Conv<pads = [0,0,0,0]>(lifted, blind_to_offsets)
            {layers}
            pooled = GlobalAveragePool(t12)
            y = Conv(pooled, last)
        }}""",
        offset=np.array(100, np.float32),
        blind_to_offsets=(np.eye(16) - 1 / 16).astype(np.float32)[..., None, None],
        w=normal(16, 16, 3, 3, std=1 / 12),
        last=normal(16, 16, 1, 1),
    )
    plan = quenchrt.build(path, "int8", samples=BATCHES).serialize()
    assert product_precisions(plan) == ["fp16", *["int8"] * 12, "fp16"]
    plan = quenchrt.build(path, "int8", samples=BATCHES, effort=0).serialize()
    assert product_precisions(plan) == [*["int8"] * 13, "fp16"]


@pytest.mark.parametrize(
    ("layer", "shape", "filters"),
    [
        ("y = Conv(x, w)", (24, 16, 3, 3), 0),
        ("y = ConvTranspose<strides = [2,2]>(x, w)", (16, 24, 2, 2), 1),
        ("t = Transpose<perm = [0,2,3,1]>(x)  y = MatMul(t, w)", (16, 24), 1),
        ("t = Flatten(x)  y = Gemm<transB = 1>(t, w)", (24, 1600), 0),
        ("f = Flatten(x)  t = Transpose(f)  y = Gemm<transA = 1>(t, w)", (1600, 24), 1),
    ],
)
def test_biases_make_up_for_rounded_weights(write_model, device, layer, shape, filters):
    """One large weight, on a channel of zeros, leaves each filter's others only a few steps."""
    w = normal(*shape)
    np.moveaxis(w, filters, 0)[:, 0] = 100
    path = write_model(f"(float[n,16,10,10] x) => (y) {{ {layer} }}", w=w)
    means = np.linspace(0, 3, 16, dtype="f")[:, None, None]
    *samples, unseen = (means * (1 + normal(2, *SHAPE, std=0.03)) for _ in range(5))
    engine = quenchrt.build(path, "int8", device=device, samples=samples, calibration="min-max")
    y, expected = engine.run({"x": unseen})["y"], as_written(path, unseen)
    assert np.linalg.norm(y - expected) < 2e-2 * np.linalg.norm(expected)  # 0.2 without.
    loaded = quenchrt.load(engine.serialize(), device)
    np.testing.assert_array_equal(loaded.run({"x": unseen})["y"], y)


def test_int8_without_samples_is_refused(block):
    with pytest.raises(quenchrt.Error, match="int8 needs typical inputs"):
        quenchrt.build(block, "int8")


@pytest.mark.parametrize(
    "zero", [np.int8(0), np.int8(-128), np.int8(-21), np.uint8(0), np.uint8(128), np.uint8(97)]
)
@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        ("Conv<pads = [1,0,2,1], strides = [2,1]>", (40, 16, 3, 3), 0),
        ("ConvTranspose<strides = [2,2]>", (16, 40, 3, 3), 1),
        ("Conv", (8, 16, 1, 1), 0),
        ("MatMul", (10, 500), 1),
    ],
)
def test_a_models_own_quantization_runs_in_integers(write_model, device, zero, layer, shape, axis):
    path = write_model(
        f"""(float[n,16,10,10] x) => (float[n,a,b,c] y) {{
            codes = QuantizeLinear(x, scale, zero)
            rounded = DequantizeLinear(codes, scale, zero)
            w = DequantizeLinear<axis = {axis}>(weight_codes, weight_scales)
            y = {layer}(rounded, w)
        }}""",
        scale=np.array(0.03, np.float32),
        zero=np.array(zero),
        weight_codes=RANDOM.integers(-128, 128, shape, np.int8),
        weight_scales=RANDOM.uniform(0.01, 0.02, shape[axis]).astype(np.float32),
    )
    for precision, tolerance in [("int8", 1e-3), ("tf32", 1e-5)]:
        engine = quenchrt.build(path, precision, device=device)
        assert error(engine.run({"x": UNSEEN})["y"], path) < tolerance
        assert product_precisions(engine.serialize(), device) == ["int8"]


@pytest.mark.parametrize(
    ("groups", "weight_zero", "reason"),
    [(2, 128, "it has groups"), (1, 3, "its weights are not signed bytes")],
)
def test_the_log_says_why_a_quantized_layer_stays_in_floats(
    write_model, monkeypatch, capfd, groups, weight_zero, reason
):
    path = write_model(
        f"""(float[n,16,10,10] x) => (float[n,a,b,c] y) {{
            codes = QuantizeLinear(x, scale)
            rounded = DequantizeLinear(codes, scale)
            w = DequantizeLinear(weight_codes, scale, weight_zero)
            [stem] y = Conv<group = {groups}>(rounded, w)
        }}""",
        scale=np.array(0.03, np.float32),
        weight_codes=RANDOM.integers(0, 256, (8, 16 // groups, 3, 3), np.uint8),
        weight_zero=np.array(weight_zero, np.uint8),
    )
    monkeypatch.setenv("QUENCH_LOG", "info")
    engine = quenchrt.build(path, device="cpu")
    assert error(engine.run({"x": UNSEEN})["y"], path) < 1e-5
    assert f'the quantized layer "stem" multiplies floats: {reason}' in capfd.readouterr().err


class Calibrator(trt.IInt8EntropyCalibrator2):
    def __init__(self, device="cpu", cache=None):
        trt.IInt8EntropyCalibrator2.__init__(self)
        self.batches, self.cache = iter(BATCHES), cache
        self.buffer = torch.empty(1, *SHAPE, device=device)

    def get_batch_size(self):
        return 1

    def get_batch(self, names):
        assert names == ["x"]
        batch = next(self.batches, None)
        return None if batch is None else [self.buffer.copy_(torch.tensor(batch)).data_ptr()]

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def int8_script(path, calibrator):
    script = Script(path)
    script.add_profile(x=[(n, *SHAPE) for n in (1, 4, 8)])
    script.config.set_flag(trt.BuilderFlag.INT8)
    script.config.int8_calibrator = calibrator
    return script


def test_a_tensorrt_calibrator_is_run_and_its_cache_reused(block, device):
    calibrator = Calibrator(device)
    y = run(int8_script(block, calibrator).engine().create_execution_context(), device, x=UNSEEN)
    assert 1e-3 < error(y["y"], block) < 4e-2
    header, *lines = calibrator.cache.decode().splitlines()
    assert header == "TRT-101303-EntropyCalibration2"
    assert [line.split(": ")[0] for line in lines] == ["b", "f", "h", "x"]

    cached = Calibrator(cache=b"\xef\xbb\xbf" + calibrator.cache.replace(b"\n", b"\r\n"))
    again = run(int8_script(block, cached).engine().create_execution_context(), device, x=UNSEEN)
    np.testing.assert_array_equal(again["y"], y["y"])
    assert len(list(cached.batches)) == len(BATCHES)


def test_a_layer_can_be_kept_out_of_int8(block):
    script = int8_script(block, Calibrator())
    script.config.set_flag(trt.BuilderFlag.FP16)
    script.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    layers = {layer.name: layer for layer in script.network}
    layers["inner"].precision = trt.float16
    layers["classify"].precision = trt.float32
    assert layers["inner"].precision_is_set
    assert product_precisions(script.plan()) == ["int8", "fp16", "int8", "fp32"]
    layers["stem"].precision = trt.bfloat16
    assert script.plan() is None
    assert "Set BuilderFlag.BF16" in script.logger.take()


def test_dynamic_ranges_stand_for_calibration(block):
    script = int8_script(block, None)
    assert script.plan() is None
    assert "INT8 needs scales" in script.logger.take()
    assert script.network.get_input(0).set_dynamic_range(-4, 4)
    assert product_precisions(script.plan()) == ["int8", "fp32", "fp32", "fp32"]
    assert "3 of 4 tensors have no INT8 scale" in script.logger.take(trt.Logger.WARNING)


@pytest.mark.parametrize(
    ("cache", "reason"),
    [
        (b"<html>", "not a calibration cache"),
        (b"TRT-8601-EntropyCalibration2\nx: 3c01\x80\n", "line 2"),
        (b"TRT-8601-EntropyCalibration2\nother: 3c010a14\n", "none of the 1 INT8 scales"),
    ],
)
def test_a_bad_calibration_cache_is_refused(block, cache, reason):
    script = int8_script(block, Calibrator(cache=cache))
    assert script.plan() is None
    assert reason in script.logger.take()


def test_the_commands_share_a_calibration_cache(block, quench, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(BATCHES))
    cache, ours, theirs = (tmp_path / name for name in ("scales", "a.plan", "b.plan"))
    flags = "--precision", "INT8", "--samples", tmp_path, "--calibration-cache", cache
    quench("build", block, *flags, "-o", ours)
    flags = f"--calib={cache}", "--layerPrecisions=*:int8,class*:fp32", "--skipInference"
    arguments = "--best", f"--onnx={block}", f"--saveEngine={theirs}", *flags
    assert quenchrt._native.run_trtexec([argument.encode() for argument in arguments]) == 0
    assert product_precisions(ours.read_bytes()) == ["int8"] * 4
    assert product_precisions(theirs.read_bytes()) == ["int8"] * 3 + ["fp32"]
    assert error(quenchrt.load(theirs).run({"x": UNSEEN})["y"], block) < 4e-2


def test_pytrt_mode_2_calibrates_on_flat_lists(block, tmp_path):
    net = pytrt.Trt()
    net.CreateEngine(block, tmp_path / "plan", [], 4, 2, [x.ravel().tolist() for x in BATCHES])
    net.DoInference(UNSEEN)
    assert 1e-3 < error(net.GetOutput("y"), block) < 4e-2
