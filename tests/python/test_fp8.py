"""FP8, from calibration and from a model's own quantization nodes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import float8_e4m3fn
from tensorrt_script import Script

import quenchrt
from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")


def normal(*shape, std=1.0, seed=0):
    return (std * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def codes(*shape, seed=0):
    return np.clip(normal(*shape, std=100, seed=seed), -448, 448).astype(float8_e4m3fn)


@pytest.fixture
def write_model(write_model):
    """With an opset that has FP8."""

    def write(graph, **weights):
        path = write_model(graph, zero=np.zeros((), float8_e4m3fn), **weights)
        model = onnx.load(path)
        model.opset_import[0].version = 19
        onnx.save(model, path)
        return path

    return write


def quantized(x, scale="scale"):
    """The nodes that round a tensor `x`, and give `x8`."""
    return f"""{x}_codes = QuantizeLinear({x}, {scale}, zero)
               {x}8 = DequantizeLinear({x}_codes, {scale}, zero)"""


def as_written(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0].astype("f")


def error(engine, path, x):
    expected = as_written(path, x)
    return np.linalg.norm(engine.run({"x": x})["y"] - expected) / np.linalg.norm(expected)


def precisions(engine, x):
    steps = engine.profile({"x": x})
    return [step["precision"] for step in steps if step["kind"] in ("conv", "matmul", "attention")]


@pytest.fixture
def fp8(write_model, device):
    """What a product of FP8 numbers runs in. Before Ada that is `fp16`."""
    if device == "cpu":
        return "fp8"
    path = write_model(
        f"(float[64,64] x) => (y) {{ {quantized('x')}  y = MatMul(x8, w) }}",
        scale=np.array(1, np.float32),
        w=codes(64, 64).astype(np.float32),
    )
    return precisions(quenchrt.build(path, "fp32", device=device, effort=0), normal(64, 64))[0]


def test_every_half_is_rounded_as_ml_dtypes_rounds_it(write_model, device):
    """Once on its way to a product, and once as a value."""
    path = write_model(
        f"(float[n,16] x) => (y, x8) {{ {quantized('x')}  y = MatMul(x8, identity) }}",
        scale=np.array(1, np.float32),
        identity=np.eye(16, dtype=np.float32),
    )
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32).reshape(-1, 16)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -448, 448).astype(float8_e4m3fn).astype(np.float32)
    got = quenchrt.build(path, device=device, effort=0).run({"x": x})
    np.testing.assert_array_equal(got["x8"], expected)
    expected[np.isnan(expected).any(1)] = np.nan
    np.testing.assert_array_equal(got["y"], expected)


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        ("Conv<pads = [1,0,2,1], strides = [2,1]>", (40, 32, 3, 3), 0),
        ("ConvTranspose<strides = [2,2]>", (32, 40, 3, 3), 1),
        ("Conv", (8, 32, 1, 1), 0),
        ("MatMul", (10, 500), 1),
    ],
)
def test_a_models_own_quantization_runs_in_fp8(fp8, write_model, device, layer, shape, axis):
    path = write_model(
        f"""(float[n,32,10,10] x) => (y) {{
            {quantized("x")}
            w = DequantizeLinear<axis = {axis}>(weight_codes, weight_scales)
            y = {layer}(x8, w)
        }}""",
        scale=np.array(0.007, np.float32),
        weight_codes=codes(*shape),
        weight_scales=np.linspace(1e-4, 2e-4, shape[axis], dtype=np.float32),
    )
    x = normal(3, 32, 10, 10)
    engine = quenchrt.build(path, device=device, effort=0)
    assert error(engine, path, x) < (1e-6 if device == "cpu" else 1e-3)
    assert precisions(engine, x) == [fp8]


@pytest.mark.parametrize("rows", [1, 300])
def test_long_sums_keep_their_digits(write_model, device, rows):
    """Terms of one sign are the worst case for tensor cores that cut digits off."""
    path = write_model(
        f"""(float[{rows},32768] x) => (y) {{
            {quantized("x")}
            w = DequantizeLinear(weight_codes, scale)
            y = MatMul(x8, w)
        }}""",
        scale=np.array(0.01, np.float32),
        weight_codes=abs(codes(32768, 32)),
    )
    engine = quenchrt.build(path, device=device, effort=0)
    assert error(engine, path, abs(normal(rows, 32768))) < 4e-2  # As docs/precision.md bounds it.


@pytest.fixture
def write_attention(write_model):
    """A transformer's attention block, with `rounded` around the tensors that it names."""

    def write(dtype, rounded):
        def use(x, scale="scale"):
            return quantized(x, scale) if x in rounded else f"{x}8 = Identity({x})"

        def layer(x, y):
            return f"""{use("w" + y, "weight_scale")}
                       {y}_sums = MatMul({x}8, w{y}8)
                       {y} = Add({y}_sums, b{y})"""

        def heads(x, order):
            return f"""{layer("x", x)}
                       {x}_split = Reshape({x}, split)
                       {x}h = Transpose<perm = {order}>({x}_split)
                       {use(x + "h")}"""

        name = "float" if dtype == np.float32 else "float16"
        weights = {f"w{y}": normal(128, 128, std=0.09, seed=i) for i, y in enumerate("qkvy")}
        weights |= {f"b{y}": normal(128, std=0.1, seed=i) for i, y in enumerate("qkvy")}
        weights |= {"scale": 2**-6, "weight_scale": 2**-10, "unit": 1 / 448, "root": 0.125}
        return write_model(
            f"""({name}[2,80,128] x) => ({name}[2,80,128] y) {{
                {use("x")}
                {heads("q", [0, 2, 1, 3])}
                {heads("k", [0, 2, 3, 1])}
                {heads("v", [0, 2, 1, 3])}
                dots = MatMul(qh8, kh8)
                scores = Mul(dots, root)
                p = Softmax(scores)
                {use("p", "unit")}
                mixed = MatMul(p8, vh8)
                turned = Transpose<perm = [0,2,1,3]>(mixed)
                joined = Reshape(turned, whole)
                {use("joined")}
                {layer("joined", "y")}
            }}""",
            split=np.array([2, 80, 2, 64]),
            whole=np.array([2, 80, 128]),
            **{key: np.asarray(w, np.float16).astype(dtype) for key, w in weights.items()},
        )

    return write


LINEAR_OPERANDS = ("x", "joined", "wq", "wk", "wv", "wy")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_projections_are_merged_and_attention_quantizes_its_result(
    fp8, write_attention, device, dtype
):
    path, x = write_attention(dtype, LINEAR_OPERANDS), normal(2, 80, 128).astype(dtype)
    engine = quenchrt.build(path, "fp16", device=device, effort=0)
    assert error(engine, path, x) < 1e-2  # Half moves a few values across a rounding's boundary.
    assert precisions(engine, x) == [fp8, "fp16", fp8]
    kinds = [step["kind"] for step in engine.profile({"x": x}) if step["kind"] != "arguments"]
    assert kinds == ["pointwise", "matmul", "attention", "matmul"]


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [(np.float32, "fp32", 2e-2), (np.float32, "fp8", 5e-2), (np.float16, "fp8", 5e-2)],
)
def test_a_rounded_softmax_is_kept_unless_fp8_is_asked_for(
    write_attention, device, dtype, precision, tolerance
):
    path = write_attention(dtype, (*LINEAR_OPERANDS, "qh", "kh", "vh", "p"))
    x = normal(2, 80, 128).astype(dtype)
    engine = quenchrt.build(path, precision, device=device, effort=0)
    assert error(engine, path, x) < tolerance
    kinds = [step["kind"] for step in engine.profile({"x": x})]
    assert ("attention" in kinds) == (precision == "fp8")


def test_a_rounded_softmax_in_a_half_model(write_attention, device):
    """Each rounding to half moves some values to the next FP8 number, in any runtime. So both are
    judged by the same model in float32."""
    rounded, x = (*LINEAR_OPERANDS, "qh", "kh", "vh", "p"), normal(2, 80, 128).astype(np.float16)
    path = write_attention(np.float16, rounded)
    ours = quenchrt.build(path, "fp32", device=device, effort=0)(x)
    theirs = as_written(path, x)
    exact = as_written(write_attention(np.float32, rounded), x.astype(np.float32))
    assert np.linalg.norm(ours - exact) < 1.25 * np.linalg.norm(theirs - exact)


def test_like_layers_keep_their_own_scales(write_model, device):
    """On a GPU they share a kernel."""
    layers = "".join(
        f"{quantized(f'h{i}', f'scale{i}')}  h{i + 1} = MatMul(h{i}8, w8) " for i in range(5)
    )
    path = write_model(
        f"""(float[300,64] x) => (y) {{
            h0 = Identity(x)  w8 = DequantizeLinear(w, unit)  {layers}  y = Identity(h5)
        }}""",
        w=np.roll(np.eye(64), 1, 0).astype(float8_e4m3fn),
        unit=np.array(3, np.float32),
        **{f"scale{i}": np.array(4.0**i / 64, np.float32) for i in range(5)},
    )
    engine = quenchrt.build(path, "fp32", device=device, effort=1)
    assert error(engine, path, normal(300, 64)) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_calibration(fp8, write_attention, device, dtype):
    path = write_attention(dtype, ())
    *samples, x = (normal(2, 80, 128, seed=i).astype(dtype) for i in range(4))
    engine = quenchrt.build(path, "fp8", device=device, samples=samples, effort=0)
    assert 1e-2 < error(engine, path, x) < 8e-2
    assert precisions(engine, x) == [fp8, "fp16", fp8]
    assert quenchrt.check(engine, [x]).fault is None
    loaded = quenchrt.load(engine.serialize(), device)
    assert loaded.precision == "fp8"
    np.testing.assert_array_equal(loaded(x), engine(x))


@pytest.fixture
def mlp(write_model):
    return write_model(
        """(float[20,64] x) => (float[20,64] y) {
            [widen] h = MatMul(x, w1)
            a = Relu(h)
            [narrow] y = MatMul(a, w2)
        }""",
        w1=normal(64, 128, std=0.1),
        w2=normal(128, 64, std=0.1),
    )


X = normal(20, 64)


def test_a_tolerance_takes_products_out_of_fp8(mlp):
    engine = quenchrt.build(mlp, "fp8", tolerance=4.5e-2, samples=[X])
    assert error(engine, mlp, X) <= 4.5e-2
    assert sorted(precisions(engine, X)) == ["fp16", "fp8"]


def test_check_finds_drift_and_no_wrong_kernel(mlp, device):
    engine = quenchrt.build(mlp, "fp8", device=device, samples=[X], effort=0)
    assert quenchrt.check(engine, [X], tolerance=1e-2).fault.kind == "drift"


def test_a_refit_quantizes_the_new_weights(mlp):
    engine = quenchrt.build(mlp, "fp8", samples=[X])
    before = engine(X)
    engine.refit({"w2": -normal(128, 64, std=0.1)})
    assert np.linalg.norm(engine(X) + before) < 3e-2 * np.linalg.norm(before)


def test_fp8_without_samples_is_refused(mlp):
    with pytest.raises(quenchrt.Error, match="fp8 needs typical inputs"):
        quenchrt.build(mlp, "fp8")


def test_the_log_says_why_a_layer_stays_in_floats(write_model, monkeypatch, capfd):
    path = write_model(
        f"(float[20,64] x) => (y) {{ {quantized('x')}  [dense] y = MatMul(x8, w) }}",
        scale=np.array(0.01, np.float32),
        w=normal(64, 128),
    )
    monkeypatch.setenv("QUENCH_LOG", "info")
    assert error(quenchrt.build(path), path, X) < 1e-6
    assert '"dense" multiplies floats: its weights are not FP8' in capfd.readouterr().err


def test_the_commands_share_a_calibration_cache(mlp, quench, tmp_path):
    np.save(tmp_path / "x.npy", X)
    cache, ours, theirs = (tmp_path / name for name in ("scales", "a.plan", "b.plan"))
    for _ in ("write the cache", "test it on the samples"):
        quench(
            "build", mlp, "--fp8", "--samples", tmp_path, "--calibration-cache", cache, "-o", ours
        )
    assert precisions(quenchrt.load(ours), X) == ["fp8"] * 2
    for flags, expected in ([], "fp16"), ([f"--calib={cache}"], "fp8"):
        arguments = "--fp16", "--fp8", f"--onnx={mlp}", f"--saveEngine={theirs}", "--skipInference"
        assert quenchrt._native.run_trtexec([each.encode() for each in (*arguments, *flags)]) == 0
        assert precisions(quenchrt.load(theirs), X) == [expected] * 2


def test_tensorrts_flag_uses_the_scales_that_there_are(mlp):
    script = Script(mlp)
    script.config.set_flag(trt.BuilderFlag.FP8)
    assert precisions(quenchrt.load(bytes(script.plan())), X) == ["fp32"] * 2
    assert "FP8 is not used" in script.logger.take(trt.Logger.WARNING)
    assert script.network.get_input(0).set_dynamic_range(-4, 4)
    assert precisions(quenchrt.load(bytes(script.plan())), X) == ["fp8", "fp32"]


@pytest.mark.parametrize(("head", "keys"), [(128, 600), (96, 77)])
def test_attention_multiplies_queries_and_keys_in_fp8(write_model, device, head, keys):
    path = write_model(
        f"""(float[3,2,1000,{head}] x) => (y) {{
            q, all_keys, all_values = Split<num_outputs = 3>(x)
            some_keys = Slice(all_keys, first, end, rows)
            v = Slice(all_values, first, end, rows)
            k = Transpose<perm = [0,1,3,2]>(some_keys)
            {quantized("q")}
            {quantized("k")}
            dots = MatMul(q8, k8)
            scores = Mul(dots, root)
            p = Softmax(scores)
            y = MatMul(p, v)
        }}""",
        scale=np.array(0.01, np.float32),
        root=np.array(0.1, np.float32),
        first=np.array([0]),
        end=np.array([keys]),
        rows=np.array([2]),
    )
    x = normal(3, 2, 1000, head)
    assert error(quenchrt.build(path, "fp16", device=device, effort=0), path, x) < 2e-3
