"""Programs that were written for TensorRT: finding Quench, Polygraphy, and `pytrt`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quenchrt
from quenchrt import pytrt

pytestmark = pytest.mark.usefixtures("auto_device")

POLYGRAPHY_PROFILE = (
    "--trt-min-shapes x:[1,32] --trt-opt-shapes x:[8,32] --trt-max-shapes x:[64,32]"
)


@pytest.fixture
def on_quench(tmp_path):
    """Runs a script's text with `python -m quenchrt`, in the folder that holds the model."""

    def run(text, *arguments):
        (tmp_path / "script.py").write_text(text)
        command = [sys.executable, "-m", "quenchrt", "script.py", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Quench" in result.stderr
        return result.stdout

    return run


@pytest.fixture
def polygraphy(on_quench):
    pytest.importorskip("polygraphy")
    text = "import sys\nfrom polygraphy.tools import main\nsys.exit(main())"
    return lambda arguments: on_quench(text, *arguments.split())


def test_a_script_and_its_children_get_quench_beside_another_tensorrt(
    on_quench, tmp_path, monkeypatch
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/tensorrt.py").write_text("__version__ = 'another'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    show = "import tensorrt; print(tensorrt.__version__, flush=True)"
    text = f"""
import subprocess, sys
sys.path.insert(0, "site")
{show}
subprocess.run([sys.executable, "-c", {show!r}])
print(__name__, *sys.argv)
"""
    output = on_quench(text, "--flag")
    assert output.split() == ["10.13.3.9", "10.13.3.9", "__main__", "script.py", "--flag"]


def test_release_8_is_there_on_request(on_quench, write_model, monkeypatch):
    write_model("(int64[2] n) => (int64[2] y) { y = Neg(n) }")
    monkeypatch.setenv("QUENCH_TENSORRT_API", "8")
    text = """
import numpy as np
import tensorrt as trt

builder = trt.Builder(trt.Logger())
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
trt.OnnxParser(network, builder.logger).parse_from_file("model.onnx")
engine = builder.build_engine(network, builder.create_builder_config())
n, y = (np.array([3, 4], trt.nptype(engine.get_binding_dtype(name))) for name in engine)
engine.create_execution_context().execute_v2([n.ctypes.data, y.ctypes.data])
print(trt.__version__, engine.num_bindings, y.dtype, *y)
"""
    assert on_quench(text).split() == ["8.6.1", "2", "int32", "-3", "-4"]


def test_polygraphy_converts_and_inspects(dense, polygraphy, tmp_path):
    polygraphy(f"convert model.onnx -o model.engine {POLYGRAPHY_PROFILE} --save-timing-cache cache")
    x = dense.input(3)
    dense.check(x, quenchrt.load(tmp_path / "model.engine").run({"x": x}))

    engine = polygraphy("inspect model model.engine --show layers attrs")
    assert "min=(1, 32), opt=(8, 32), max=(64, 32)" in engine
    assert "product + clip" in engine
    network = polygraphy("inspect model model.onnx --display-as trt --show layers attrs")
    assert "clip [Op: LayerType.ACTIVATION]" in network
    assert "p [dtype=float32, shape=(-1, 16)]" in network


@pytest.mark.parametrize("shapes", ["", f"{POLYGRAPHY_PROFILE} --input-shapes x:[5,32]"])
def test_polygraphy_finds_that_onnxruntime_agrees(dense, polygraphy, gpu, shapes):
    assert "PASSED" in polygraphy(f"run model.onnx --trt --onnxrt --atol 1e-4 {shapes}")


def test_pytrt_builds_a_plan_and_then_loads_it(dense, tmp_path):
    plan = str(tmp_path / "model.engine")
    for model in str(dense.path), "":
        trt = pytrt.Trt()
        trt.CreateEngine(model, plan, ["p"], 8, 0, [])
        x = dense.input(3)
        trt.DoInference(x.astype("f8").ravel())
        dense.check(x, {"y": trt.GetOutput("y"), "sums": trt.CopyFromDeviceToHost(2)})
        np.testing.assert_array_equal(np.maximum(trt.GetOutput("p"), 0), trt.GetOutput("y"))
    with pytest.raises(quenchrt.Error, match=r"\(5,\) does not fill"):
        trt.DoInference(np.zeros(5))


def test_pytrt_replaces_a_plan_that_it_cannot_load(dense, tmp_path):
    plan = tmp_path / "model.engine"
    plan.write_bytes(b"ptrt" + bytes(60))
    with pytest.warns(UserWarning, match="NVIDIA"):
        pytrt.Trt().BuildEngine(dense.path, plan)
    assert quenchrt.load(plan).inputs[0].name == "x"


def test_metadata_finds_tensorrt_and_pip_does_not(monkeypatch):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    monkeypatch.setenv("QUENCH_TENSORRT_API", "11")
    found = python("-c", "from importlib.metadata import version; print(version('TensorRT'))")
    assert found.stdout.split() == ["11.1.0.106"], found.stderr
    assert "not found: tensorrt" in python("-m", "pip", "show", "tensorrt").stderr


@pytest.mark.parametrize("driver", ["null_driver", "gpu"])
def test_a_gpu_allocator_gives_the_memory_and_gets_it_back(request, write_model, driver):
    given = request.getfixturevalue(driver)
    environment = os.environ | {"QUENCH_DEVICE": given} if driver == "gpu" else given
    model = write_model(
        "(float[n,32] x) => (y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }",
        w=np.random.default_rng(0).standard_normal((32, 32), np.float32),
    )
    command = sys.executable, Path(__file__).with_name("gpu_allocator_session.py"), model
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "your allocator has refused" in result.stdout + result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])
    assert min(seen["built"], seen["loaded"]) >= 32 * 32 * 4
    assert seen["run"] >= seen["loaded"] + 64 * 32 * 4
    assert seen["afterwards"] == 0
