"""Quench as users install it: in a fresh environment, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "examples/classifier.onnx"
# The same place in every copy of the sources, so that ccache knows them all.
BUILD_FOLDER = "-Cbuild-dir=build/release"

MAIN_JOB = f"""
import sys
import numpy as np
import quenchrt

assert quenchrt.__file__.startswith(sys.prefix)
quenchrt.build({str(MODEL)!r}, device="cpu").save("model.plan")
engine = quenchrt.load("model.plan", device="cpu")
(port,) = engine.inputs
shape = [size if isinstance(size, int) else 2 for size in port.shape]
x = np.random.default_rng(0).standard_normal(shape, np.float32)
(y,) = engine.run({{port.name: x}}).values()
assert np.isfinite(y).all()
"""

NO_CUDA_IS_LOADED = """
import re
assert not re.findall(r"lib(cuda|nvrtc|cublas|cudnn)", open("/proc/self/maps").read())
"""

OTHERS_AGREE = f"""
session = onnxruntime.InferenceSession({str(MODEL)!r})
(expected,) = session.run(None, {{port.name: x}})
(tensor,) = engine.run({{port.name: torch.from_numpy(x)}}).values()
torch.testing.assert_close(tensor, torch.from_numpy(expected), rtol=1e-4, atol=1e-4)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, with_pip=True)

    def run(self, program, *arguments):
        variables = {**os.environ, "TMPDIR": str(self.folder), "CCACHE_BASEDIR": str(self.folder)}
        variables.pop("PYTHONPATH", None)
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def site_packages(self):
        return next(self.folder.glob("lib/*/site-packages"))

    def check_main_job(self):
        self.run("python", "-c", MAIN_JOB + NO_CUDA_IS_LOADED)
        assert "latency" in self.run("quench", "bench", "model.plan", "--seconds=0")
        assert "PASSED" in self.run("trtexec", "--loadEngine=model.plan", "--duration=0")


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """The wheel is built from the source distribution, which is thus shown to be complete."""
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.run(sys.executable, "-m", "build", BUILD_FOLDER, "--outdir", "dist", ROOT)
    (wheel,) = environment.folder.glob("dist/*.whl")
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    environment.run("pip", "install", wheel)
    return environment


def test_a_wheel_runs_the_main_job(from_wheel):
    from_wheel.check_main_job()


def test_an_install_from_git_runs_the_main_job(tmp_path):
    environment = Environment(tmp_path)
    environment.run("pip", "install", "pip>=23.1")
    environment.run("pip", "install", BUILD_FOLDER, f"git+{ROOT.as_uri()}")
    environment.check_main_job()


def test_tensorrt_is_quenchs_unless_another_is_installed(from_wheel, tmp_path):
    show = "import pytrt, tensorrt; print(pytrt.__name__, tensorrt.__name__)"
    assert from_wheel.run("python", "-c", show) == "quenchrt.pytrt quenchrt.tensorrt\n"

    # The system's packages come after those of the environment.
    (tmp_path / "tensorrt.py").touch()
    show = f"import sys; sys.path.append({str(tmp_path)!r}); {show}"
    assert from_wheel.run("python", "-c", show) == "quenchrt.pytrt tensorrt\n"


def test_the_compiling_helper_lies_beside_the_module_and_starts(from_wheel):
    helper = from_wheel.site_packages() / "quenchrt/quench-nvrtc"
    assert "Quench starts this" in subprocess.run([helper], capture_output=True, text=True).stderr


def test_a_cpp_program_links_with_the_wheels_prefix(from_wheel):
    root = from_wheel.run("quench", "prefix", "--tensorrt", "10").strip()
    source, program = from_wheel.folder / "main.cpp", from_wheel.folder / "main"
    source.write_text("#include <NvInfer.h>\nint main() { return !getPluginRegistry(); }")
    flags = f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lnvinfer"
    subprocess.run([os.environ.get("CXX", "c++"), source, "-o", program, *flags], check=True)
    subprocess.run([program], check=True)


def test_the_module_keeps_to_itself(from_wheel):
    (module,) = from_wheel.site_packages().glob("quenchrt/_native*.so")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", module], text=True)
    assert symbols.split()[2::3] == ["PyInit__native", "quench_plugin_registry_1"]
    dynamic = subprocess.check_output(["readelf", "-d", module], text=True)
    needed = {line.split("[")[1].split(".")[0] for line in dynamic.splitlines() if "NEEDED" in line}
    assert {name for name in needed if name.startswith("lib")} <= {
        "libc",
        "libdl",
        "libm",
        "libpthread",
    }


@pytest.mark.parametrize("order", ["quenchrt, torch, onnxruntime", "onnxruntime, torch, quenchrt"])
def test_works_beside_torch_and_onnxruntime(from_wheel, order):
    borrow_them = f"import sys; sys.path.append({sysconfig.get_path('platlib')!r})\n"
    from_wheel.run("python", "-c", f"{borrow_them}import {order}{MAIN_JOB}{OTHERS_AGREE}")
