"""The host's side of the GPU back end, on a driver that checks its calls and runs no kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def model(write_model):
    return write_model(
        """(float[n,32,16,16] x) => (float[n,64] y) {
            a = Conv<pads = [1,1,1,1]>(x, filters)
            b = Relu(a)
            c = GlobalAveragePool(b)
            d = Flatten(c)
            e = MatMul(d, matrix)
            y = Softmax(e)
        }""",
        filters=np.random.default_rng(0).standard_normal((64, 32, 3, 3), np.float32),
        matrix=np.eye(64, dtype=np.float32),
    )


@pytest.fixture
def session(null_driver, model):
    def run(precision, **settings):
        script = Path(__file__).with_name("null_driver_session.py")
        driver = {f"NULL_DRIVER_{name.upper()}": str(value) for name, value in settings.items()}
        environment = null_driver | driver
        command = [sys.executable, script, model, precision]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("precision", "architecture"), [("fp16", 90), ("int8", 86)])
def test_makes_only_valid_calls_and_gives_everything_back(session, precision, architecture):
    result = session(precision, architecture=architecture)

    assert result.returncode == 0, result.stderr
    assert "null driver:" not in result.stderr
    first, second = json.loads(result.stdout)
    assert first["shapes"] == [[1, 64], [4, 64], [3, 64], [4, 64]]
    assert precision in first["precisions"]
    assert first["in_use"] > first["afterwards"] == second["afterwards"]


@pytest.mark.parametrize(("version", "has_while_nodes"), [(13000, True), (12020, False)])
def test_a_loop_stays_on_the_gpu_if_the_driver_allows(
    null_driver, write_model, version, has_while_nodes
):
    model = write_model(
        """(float[t,4] x, float[4] start) => (y) {
            y = Scan<num_scan_inputs=1, body = b (s, row) => (s2) { s2 = Add(s, row) }>(start, x)
        }"""
    )
    script = f"""if True:
        import ctypes, numpy as np, quenchrt
        engine = quenchrt.build({str(model)!r}, effort=0)
        engine(np.ones((100, 4), np.float32), np.ones(4, np.float32))
        print(ctypes.CDLL("libcuda.so.1").null_driver_graph_launches())"""
    environment = null_driver | {"NULL_DRIVER_VERSION": str(version)}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "null driver:" not in result.stderr
    assert int(result.stdout) == 2 + (1 if has_while_nodes else 100)


def test_a_full_gpu_is_an_error(session):
    result = session("fp16", memory=0)

    assert result.returncode == 1
    assert "memory" in result.stderr.splitlines()[-1]


def test_a_plans_code_is_used_only_if_trusted(null_driver, write_model, tmp_path):
    model = write_model("(float[64] x) => (float[64] y) { y = Tanh(x) }")
    command = [sys.executable, Path(__file__).with_name("trust_session.py"), model]
    subprocess.run(command, env=null_driver, cwd=tmp_path, check=True)

    untrusted, trusted = json.loads((tmp_path / "compiled.json").read_text())
    assert all(untrusted)
    assert not any(trusted)


def test_a_cudnn_for_another_cuda_is_passed_over(null_driver, write_model, tmp_path):
    # The real one aborts when it misses the cuBLASLt of its own CUDA.
    source = """#include <cstdlib>
        extern "C" {
        unsigned long cudnnGetCudartVersion() { return 11080; }
        void cudnnCreate() { abort(); }
        void cudnnDestroy() {}
        void cudnnSetStream() {}
        void cudnnGetErrorString() {}
        }"""
    cudnn = tmp_path / "libcudnn.so.9"
    flags = "-shared", "-fPIC", f"-Wl,-soname,{cudnn.name}", "-xc++", "-", "-o", cudnn
    subprocess.run([os.environ.get("CXX", "c++"), *flags], input=source, text=True, check=True)
    model = write_model(
        "(float[1,8,8,8] x) => (float[1,8,6,6] y) { y = Conv(x, w) }",
        w=np.ones((8, 8, 3, 3), np.float32),
    )
    script = f"""if True:
        import ctypes, quenchrt
        ctypes.CDLL({str(cudnn)!r})
        quenchrt.build({str(model)!r}, effort=1)"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        command, env=null_driver | {"QUENCH_TACTIC": "cudnn"}, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert "is for CUDA 11" in result.stderr


def test_the_host_keeps_no_weights_and_needs_no_file(null_driver, write_model, tmp_path):
    weights = {f"w{i}": np.eye(1024, dtype=np.float32) for i in range(8)}
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(8))
    model = write_model(f"(float[1,1024] x0) => (float[1,1024] x8) {{ {nodes} }}", **weights)
    script = Path(__file__).with_name("weights_session.py")
    command = [sys.executable, script, model, tmp_path / "plan"]
    result = subprocess.run(command, env=null_driver, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "null driver:" not in result.stderr
    held = json.loads(result.stdout)
    assert max(held["built"], held["loaded"]) < 0.1 * 8 * 4 * 1024**2
    assert (held["before"], held["rebuilt"], held["after"]) == (1, False, 0.5**8)
    assert held["on_gpu_after"] == held["on_gpu"]
