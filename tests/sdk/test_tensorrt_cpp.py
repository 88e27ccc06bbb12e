"""TensorRT's C++ interface and custom plugins, by way of the installed prefixes."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from torch.nn import functional

import quenchrt
from quenchrt import tensorrt as trt

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).parent / "tensorrt"
MODEL = ROOT / "examples/classifier.onnx"
COMPILE = os.environ.get("CXX", "c++"), "-std=c++11", "-Wall", "-Wextra", "-Werror"
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def run(*command, status=0, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def ramp(*shape):
    return (np.arange(np.prod(shape)) * 7 % 11 / 4 - 1).astype(np.float32).reshape(shape)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("QUENCH_DEVICE", "cpu")


@pytest.fixture(scope="module")
def root_of(prefix):
    return lambda release: Path(
        run(prefix / "bin/quench", "prefix", f"--tensorrt={release}").strip()
    )


def flags_for(root):
    return f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lnvinfer"


@pytest.fixture(scope="module")
def plugins_for(root_of, tmp_path_factory):
    @cache
    def build(release):
        library = tmp_path_factory.mktemp("plugins") / "libplugins.so"
        source = SOURCES / "plugins.cpp"
        run(*COMPILE, "-shared", "-fPIC", source, "-o", library, *flags_for(root_of(release)))
        return library

    return build


@pytest.fixture(scope="module")
def registry(plugins_for):
    assert trt.get_plugin_registry().load_library(plugins_for(10))
    return trt.get_plugin_registry()


@pytest.fixture
def plugin_model(tmp_path):
    """y = twice(3 * relu(x)) + 1, where the 3 is an attribute of the plugin."""
    model = parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18, "own": 1]>
        model (float[n,m] x) => (float[n,k] y) {
            r = Relu(x)
            [doubling] t = own.Twice<factor = 3.0, unlisted = 5>(r)
            one = Constant<value_float = 1.0>()
            y = Add(t, one)
        }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def plugin_model_result(x):
    return np.repeat(3 * np.maximum(x, 0), 2, axis=1) + 1


# The headers and libraries


@pytest.mark.parametrize(
    ("release", "plugins_release", "version"), [(8, 8, 8601), (10, 10, 101303), (11, 8, 110100)]
)
def test_a_program_is_right_with_each_release(
    root_of, plugins_for, tmp_path, release, plugins_release, version
):
    libraries = plugins_for(plugins_release), "-lnvinfer_plugin", "-lnvonnxparser", "-lnvparsers"
    program = tmp_path / "client"
    run(*COMPILE, SOURCES / "client.cpp", "-o", program, *flags_for(root_of(release)), *libraries)
    lines = (line.split(":") for line in run(program, MODEL).splitlines())
    printed = {name: np.array(numbers.split(), np.float32) for name, numbers in lines}

    x, kernel, bias = map(torch.from_numpy, (ramp(3, 2, 8, 8), ramp(4, 1, 3, 3), ramp(4)))
    y = functional.conv2d(x, kernel, bias, stride=2, padding=1, groups=2)
    y = functional.max_pool2d(functional.leaky_relu(y, 0.25), 2).repeat_interleave(2, 3)
    expected = {
        "version": [version, 4 if release == 8 else 8],
        "layers": y.permute(0, 2, 3, 1),
        "parsed": onnxruntime.InferenceSession(MODEL).run(None, {"images": ramp(2, 3, 32, 32)})[0],
        "refitting": 3 + ramp(17)[1:],
        "plugins": -np.repeat(np.maximum(6 * ramp(5, 3) + ramp(3), 0), 2),
    }
    if release == 8:
        expected["implicit_batch"] = 2 * ramp(3, 3) + ramp(3)
    # In INT8, each of the 32 terms has two factors of up to 1.5, rounded by up to 1.5 / 254.
    product = np.ravel(ramp(4, 32) @ ramp(32, 32).T)
    np.testing.assert_allclose(printed.pop("callbacks"), product, atol=32 * 2 * 1.5 * 1.5 / 254)
    assert printed.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(printed[name], np.ravel(values), 1e-4, 1e-5, err_msg=name)


def test_each_header_stands_alone_and_the_version_is_text(root_of):
    headers = sorted(root_of(8).glob("include/*.h"))
    assert {"NvInferRuntimeCommon.h", "NvUtils.h"} <= {header.name for header in headers}
    run(*COMPILE, "-fsyntax-only", "-xc++-header", "-w", *headers)
    for release in 8, 10, 11:
        text = (root_of(release) / "include/NvInferVersion.h").read_text()
        assert f"#define NV_TENSORRT_MAJOR {release}\n" in text


def test_a_wheel_has_the_same_prefixes_and_no_links(install, prefix):
    package = install("python") / "quenchrt"
    assert not [path for path in package.rglob("*") if path.is_symlink()]
    show = "from _native import run_cli as run; run([b'prefix']); run([b'prefix', b'--tensorrt=8'])"
    sdk, eight = map(Path, run(sys.executable, "-c", show, PYTHONPATH=str(package)).splitlines())
    assert (sdk, eight.parent) == (package / "sdk", package / "sdk/lib/quench")
    assert (sdk / "include/quench/quench.h").exists()

    def files(root):
        return {path.relative_to(root) for path in root.glob("lib/quench/**/*")}

    assert files(sdk) == files(prefix)
    assert f"{sdk}/" in run("ldd", eight / "lib/libnvinfer.so")


@pytest.fixture(scope="module")
def example(root_of, tmp_path_factory):
    if NVCC is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("example")
    settings = f"-DTensorRT_ROOT={root_of(10)}", f"-DCMAKE_CUDA_COMPILER={NVCC}"
    run("cmake", "-S", ROOT / "examples/tensorrt", "-B", folder, *settings)
    run("cmake", "--build", folder)
    return folder / "swish"


def test_the_example_links_with_quench(example):
    assert re.search(r"libquench\.so\S* => /", run("ldd", example))


def test_the_example_is_right(gpu, example):
    printed = re.findall(r"(\S+) -> (\S+)", run(example, QUENCH_DEVICE=gpu))
    x, y = torch.tensor(np.array(printed, np.float32)).T
    torch.testing.assert_close(y, -functional.silu(x.tanh() * 2) / 2, rtol=1e-4, atol=1e-5)


# Plugins, from Python and the commands


def test_a_library_registers_its_plugins_even_before_the_import(plugins_for):
    script = f"""
import ctypes
ctypes.CDLL({str(plugins_for(8))!r})
from quenchrt import tensorrt as trt
print(*(creator.name for creator in trt.get_plugin_registry().plugin_creator_list))
"""
    assert {"Twice", "ScaleV2", "EfficientNMS_TRT"} <= set(
        run(sys.executable, "-c", script).split()
    )


def test_an_onnx_node_finds_its_plugin_at_any_shape(registry, plugin_model):
    engine = quenchrt.build(plugin_model)
    for x in ramp(2, 3), ramp(7, 5), ramp(1, 1):
        np.testing.assert_array_equal(engine(x), plugin_model_result(x))


@pytest.mark.parametrize("batch", [1, 2])
def test_the_batch_of_an_old_plugin_is_its_first_inputs(registry, batch):
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18, "own": 1]>
        model (float[{batch},3] x, float[4,3] weights) => (y) {{
            y = own.ScaleIOExt<factor = 2.0>(x, weights)
        }}"""
    )
    x, weights = ramp(batch, 3), ramp(4, 3)
    y = quenchrt.build(model, device="cpu")(x, weights)
    np.testing.assert_allclose(y, 2 * x + weights[:batch], 1e-6, strict=True)


def test_the_commands_load_only_what_they_are_given(prefix, plugins_for, plugin_model, tmp_path):
    quench, trtexec, plan = prefix / "bin/quench", prefix / "bin/trtexec", tmp_path / "model.plan"
    library = plugins_for(10)
    build = f"--onnx={plugin_model}", "--shapes=x:2x3", "--duration=0", "--warmUp=0"
    assert "Twice" in run(trtexec, *build, status=1)
    run(trtexec, *build, f"--staticPlugins={library}", f"--saveEngine={plan}")
    assert "Twice" in run(quench, "inspect", plan, status=2)
    assert "plugin" in run(quench, "inspect", plan, "--plugin", library)
    assert "doubling" in run(quench, "profile", plan, "--plugin", library, "--seconds=0")


def plan_of(add_layers, **shapes):
    builder = trt.Builder(trt.Logger())
    network = builder.create_network()
    inputs = [network.add_input(name, *kind) for name, kind in shapes.items()]
    layer = add_layers(network, inputs)
    for i in range(layer.num_outputs):
        network.mark_output(layer.get_output(i))
    return bytes(builder.build_serialized_network(network, builder.create_builder_config()))


def fields(**values):
    return trt.PluginFieldCollection(trt.PluginField(*each) for each in values.items())


def test_a_plugin_layer_is_cast_around_and_named_when_missing(registry, prefix, tmp_path):
    creator = registry.get_plugin_creator("ScaleIOExt", "1")
    assert [field.name for field in creator.field_names] == ["factor"]
    plugin = creator.create_plugin("scale", fields(factor=np.float32([1.5])))
    plan = plan_of(lambda network, x: network.add_plugin_v2(x, plugin), x=(trt.float16, (2, 4)))
    x = ramp(2, 4).astype(np.float16)
    np.testing.assert_array_equal(quenchrt.load(plan)(x), x * 1.5, strict=True)

    (tmp_path / "scale.plan").write_bytes(plan)
    refusal = run(prefix / "bin/quench", "inspect", tmp_path / "scale.plan", status=2)
    assert re.search('"ScaleIOExt".*Load its library', refusal)


def test_a_v3_plugin_gives_a_size_that_data_decides(registry):
    creator = registry.get_creator("Positives", "1")
    plugin = creator.create_plugin("p", fields(factor=np.float32([2])), trt.TensorRTPhase.BUILD)
    plan = plan_of(lambda network, x: network.add_plugin_v3(x, [], plugin), x=(trt.float32, (9,)))
    engine = quenchrt.load(plan)
    for x in ramp(9), -ramp(9), -np.ones(9, np.float32):
        values, count = engine(x)
        np.testing.assert_array_equal(values, 2 * x[x > 0])
        assert count == (x > 0).sum()


def test_the_standard_nms_comes_from_the_registry():
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1")
    settings = fields(
        score_threshold=np.float32([0.25]),
        iou_threshold=np.float32([0.5]),
        max_output_boxes=np.int32([3]),
    )
    plugin = creator.create_plugin("nms", settings)
    plan = plan_of(
        lambda network, inputs: network.add_plugin_v2(inputs, plugin),
        boxes=(trt.float32, (1, 3, 4)),
        scores=(trt.float32, (1, 3, 1)),
    )
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]]])
    count, _, scores, _ = quenchrt.load(plan)(boxes, np.float32([[[0.5], [0.75], [0.375]]]))
    assert (count.tolist(), scores.tolist()) == ([[2]], [[0.75, 0.375, 0]])
