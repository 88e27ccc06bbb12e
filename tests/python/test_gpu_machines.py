"""Other people's drivers, GPUs and NVRTCs, as the null driver plays them."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import quenchrt

SCRIPT = Path(__file__).with_name("gpu_machine_session.py")
# The CUDA that each branch of the driver is for.
DRIVERS = {525: 12000, 535: 12020, 550: 12040, 570: 12080, 580: 13000}
ARCHITECTURES = 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121


@pytest.fixture
def machine(null_driver):
    """Runs Python with these arguments. The keywords describe the GPU, or are variables."""

    def run(*arguments, python=sys.executable, **settings):
        named = {k if k.isupper() else f"NULL_DRIVER_{k.upper()}": v for k, v in settings.items()}
        environment = null_driver | {"QUENCH_DEVICE": ""} | {k: str(v) for k, v in named.items()}
        command = [python, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "null driver:" not in result.stderr
        return result

    return run


@pytest.fixture
def model(write_model):
    return write_model(
        """(float[32,64] x) => (float[32,64] y) {
            a = Relu(x)
            y = MatMul(a, w)
        }""",
        w=np.eye(64, dtype=np.float32),
    )


def quench(*arguments):
    return "-m", "quenchrt._cli", *arguments


def built(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("driver", "architecture"), [(525, 75), (535, 90), (535, 87), (580, 110)])
def test_builds_and_runs(machine, model, driver, architecture):
    result = machine(SCRIPT, model, architecture, version=DRIVERS[driver])

    assert built(result) == {str(architecture): "built"}


def test_a_gpu_that_nvrtc_does_not_know_gets_older_code(machine, model):
    # The first takes the machine code of sm_121, and the second PTX.
    result = machine(SCRIPT, model, 129, 990, version=13990)

    assert built(result) == {"129": "built", "990": "built"}


def test_ptx_is_not_given_to_an_older_driver(machine, model):
    result = machine(SCRIPT, model, 990, version=12000)

    assert "Update the driver" in built(result)["990"]


def test_quench_arch_runs_that_architectures_kernels(machine, model):
    report = built(
        machine(*quench("inspect", model, "--fp16", "--effort=1", "--json"), QUENCH_ARCH=75)
    )

    assert report["device_description"] == "Null GPU as sm_75"
    assert report["steps"][-1]["tactic"].startswith("mma")


def test_turing_multiplies_int8_on_tensor_cores(machine, model, tmp_path):
    samples = [{"x": np.ones((32, 64), np.float32)}]
    plan = tmp_path / "int8.plan"
    quenchrt.build(model, "int8", device="cpu", effort=0, samples=samples).save(plan)
    report = built(machine(*quench("profile", plan, "--seconds=0.01", "--json"), architecture=75))

    product = report["steps"][-1]
    assert (product["precision"], product["tactic"][:3]) == ("int8", "mma")


def test_a_trusted_plan_uses_no_fp8_that_the_gpu_lacks(machine, model, tmp_path):
    samples, plan = tmp_path / "x.npy", tmp_path / "fp8.plan"
    np.save(samples, np.ones((32, 64), np.float32))
    build = quench("build", model, "--fp8", "--effort=0", "--samples", samples, "-o", plan)
    assert machine(*build, architecture=80).returncode == 0
    profile = quench("profile", plan, "--trust-code", "--seconds=0.01", "--json")

    assert built(machine(*profile, architecture=80))["steps"][-1]["precision"] == "fp16"


TENSORRT_SCRIPT = """if True:
    import sys
    from quenchrt import tensorrt as trt
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network()
    assert trt.OnnxParser(network, logger).parse_from_file(sys.argv[1])
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    engine = trt.Runtime(logger).deserialize_cuda_engine(open(sys.argv[2], "rb").read())
    print(plan is not None, engine is not None)"""
TRTEXEC = "-c", "from quenchrt._cli import trtexec; raise SystemExit(trtexec())"


@pytest.fixture
def plan(model, tmp_path):
    quenchrt.build(model, device="cpu").save(tmp_path / "model.plan")
    return tmp_path / "model.plan"


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"version": 11080}, "Install driver 525"),
        ({"init": 803}, "Restart the machine"),
        ({"architecture": 70}, "older than Turing"),
    ],
)
def test_tensorrt_refuses_an_unusable_gpu(machine, model, plan, fault, remedy):
    script = machine("-c", TENSORRT_SCRIPT, model, plan, **fault)
    trtexec = machine(*TRTEXEC, f"--onnx={model}", **fault)

    assert "False False" in script.stdout
    assert trtexec.returncode == 1
    for text in script.stdout + script.stderr, trtexec.stdout + trtexec.stderr:
        assert remedy in text
        assert "QUENCH_DEVICE=cpu" in text


@pytest.mark.parametrize("wish", [{"QUENCH_DEVICE": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_tensorrt_takes_the_cpu_if_that_is_meant(machine, model, plan, wish):
    assert machine("-c", TENSORRT_SCRIPT, model, plan, init=100, **wish).stdout == "True True\n"


def test_turing_has_no_tf32(machine):
    script = "import quenchrt.tensorrt as t; print(t.Builder(t.Logger()).platform_has_tf32)"

    assert [machine("-c", script, architecture=a).stdout for a in (75, 86)] == ["False\n", "True\n"]


def test_a_jetsons_memory_holds_the_weights_once(machine, write_model, tmp_path):
    megabytes = 32
    model = write_model(
        "(float[8388608] x) => (float[8388608] y) { y = Add(x, w) }",
        w=np.arange(megabytes << 18, dtype=np.float32),
    )
    script = """if True:
        import re, sys, quenchrt
        def held():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        model, plan = sys.argv[1:]
        quenchrt.build(model, effort=0).save(plan)
        before = held()
        engine = quenchrt.load(plan)
        print(held() - before)
        open(plan, "w").close()
        engine.save(plan + "2")"""
    plan = tmp_path / "model.plan"
    result = machine("-c", script, model, plan, architecture=87, integrated=1, TMPDIR=tmp_path)

    assert 0.9 * megabytes < built(result) < 1.5 * megabytes
    y = quenchrt.load(f"{plan}2", device="cpu")(np.zeros(megabytes << 18, np.float32))
    np.testing.assert_array_equal(y, np.arange(megabytes << 18))


def test_doctor_passes_on_this_machine(device):
    command = [sys.executable, *quench("doctor", "--device", device)]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall("^ok ", result.stdout, re.MULTILINE)) >= 18


def test_doctor_sees_through_a_gpu_that_computes_nothing(machine):
    result = machine(*quench("doctor"), architecture=75, name="GeForce GTX 1660", version=12020)

    assert result.returncode == 1
    assert re.search(r"Driver +for CUDA 12\.2", result.stdout)
    assert re.search("GTX 1660, sm_75, .* without tensor cores", result.stdout)
    assert re.search(r"NVRTC +12\.", result.stdout)
    assert re.search(r"cuBLASLt .*pip install 'quenchrt\[cuda12]'", result.stdout)
    assert not re.search("^(ok|FAILED) ", result.stdout, re.MULTILINE)
    assert len(re.findall("^WRONG ", result.stdout, re.MULTILINE)) >= 18


def test_doctor_stops_at_a_driver_that_is_out_of_order(machine):
    result = machine(*quench("doctor"), init=803)

    assert result.returncode == 1
    assert "Restart the machine" in result.stdout
    assert "kernel family" not in result.stdout


def pip_install(requirement, site):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"
    subprocess.run([*pip, site, requirement], check=True)


@pytest.mark.packaging
@pytest.mark.parametrize("nvrtc", ["12.1", "12.4", "12.8", "13.0"])
def test_each_pairing_builds_or_has_a_remedy_that_works(machine, model, nvrtc, tmp_path):
    # An environment that has only this NVRTC, though the system may have another.
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    for package in quenchrt, np, ml_dtypes:
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    pip_install(f"nvidia-cuda-nvrtc{'-cu12' if nvrtc < '13' else ''}=={nvrtc}.*", site)
    python = tmp_path / "venv/bin/python"

    def outcomes(version, *architectures):
        return built(machine(SCRIPT, model, *architectures, python=python, version=version))

    def outcomes_of_all():
        return {
            (version, gpu): outcome
            for version in DRIVERS.values()
            for gpu, outcome in outcomes(version, *ARCHITECTURES).items()
        }

    # Their products of bytes and of FP8 came to PTX at different times.
    for architecture in 89, 90:
        doctor = machine(*quench("doctor"), python=python, architecture=architecture)
        assert f"NVRTC     {nvrtc}" in doctor.stdout
        assert "FAILED" not in doctor.stdout

    results = outcomes_of_all()
    if any("pip install 'quenchrt[cuda12]'" in outcome for outcome in results.values()):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
        pip_install(re.search(r'cuda12 = \[[^]]*"(nvidia-cuda-nvrtc[^"]*)"', project)[1], site)
        results = outcomes_of_all()
    for (version, gpu), outcome in results.items():
        if outcome != "built":
            assert "Update the driver" in outcome, (version, gpu)
            assert int(gpu) >= 100  # Which no driver of that age knows.
            assert results[DRIVERS[580], gpu] == "built"


@pytest.mark.packaging
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_family_compiles_and_launches(machine, architecture):
    result = machine(*quench("doctor"), architecture=architecture)

    assert len(re.findall("^WRONG ", result.stdout, re.MULTILINE)) >= 18
    assert "FAILED" not in result.stdout
