"""Quench as users install it: in a fresh environment, outside the checkout."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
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
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder], check=True)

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
def wheels(tmp_path_factory):
    """They are built from the source distribution, which is thus shown to be complete."""
    if "QUENCH_WHEELS" in os.environ:
        return Path(os.environ["QUENCH_WHEELS"]).resolve()
    folder = tmp_path_factory.mktemp("sources")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", folder, ROOT], check=True)
    subprocess.run(["tar", "xf", *folder.glob("*.tar.gz")], cwd=folder, check=True)
    (script,) = folder.glob("*/scripts/build_wheels.sh")
    subprocess.run([script, "3.10", "3.12"], check=True)
    return script.parents[1] / "dist"


def install(wheels, environment):
    tag = "cp310-cp310" if (environment.folder / "lib/python3.10").exists() else "cp312-abi3"
    (wheel,) = wheels.glob(f"quenchrt-*-{tag}-manylinux_2_28_{platform.machine()}.whl")
    environment.run("pip", "install", wheel)
    return environment


@pytest.fixture(scope="module")
def from_wheel(wheels, tmp_path_factory):
    return install(wheels, Environment(tmp_path_factory.mktemp("wheel")))


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_a_wheel_runs_the_main_job(wheels, version, tmp_path):
    create = "micromamba create --quiet --yes --override-channels -c conda-forge --prefix"
    subprocess.run([*create.split(), tmp_path / "conda", f"python={version}"], check=True)
    install(wheels, Environment(tmp_path / "venv", tmp_path / "conda/bin/python")).check_main_job()


def test_an_install_from_git_runs_the_main_job(tmp_path):
    environment = Environment(tmp_path)
    environment.run("pip", "install", "pip>=23.1")
    environment.run("pip", "install", BUILD_FOLDER, f"git+{ROOT.as_uri()}")
    environment.check_main_job()


def test_tensorrt_is_the_wheels_unless_another_is_installed(from_wheel, tmp_path):
    show = "import pytrt, tensorrt; print(pytrt.__name__, tensorrt.__name__)"
    assert from_wheel.run("python", "-c", show) == "quenchrt.pytrt quenchrt.tensorrt\n"

    # The system's packages come after those of the environment.
    (tmp_path / "tensorrt.py").touch()
    show = f"import sys; sys.path.append({str(tmp_path)!r}); {show}"
    assert from_wheel.run("python", "-c", show) == "quenchrt.pytrt tensorrt\n"


def test_the_wheels_compiling_helper_lies_beside_the_module_and_starts(from_wheel):
    helper = from_wheel.site_packages() / "quenchrt/quench-nvrtc"
    assert "Quench starts this" in subprocess.run([helper], capture_output=True, text=True).stderr


def test_a_cpp_program_links_with_the_wheels_prefix(from_wheel):
    root = from_wheel.run("quench", "prefix", "--tensorrt", "10").strip()
    source, program = from_wheel.folder / "main.cpp", from_wheel.folder / "main"
    source.write_text("#include <NvInfer.h>\nint main() { return !getPluginRegistry(); }")
    flags = f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lnvinfer"
    subprocess.run([os.environ.get("CXX", "c++"), source, "-o", program, *flags], check=True)
    subprocess.run([program], check=True)


def test_the_cpp_example_builds_against_the_wheel(from_wheel, tmp_path):
    root = from_wheel.run("quench", "prefix").strip()
    configure = "cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={root}"
    subprocess.run(configure, check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    program, plan = tmp_path / "classify", tmp_path / "model.plan"
    assert "with probability" in subprocess.check_output([program, MODEL, plan], text=True)
    refusal = subprocess.run([program, "absent.onnx", plan], capture_output=True, text=True)
    assert re.search("classify: .*absent.onnx", refusal.stderr)


def test_the_wheels_library_shares_its_callers_cpp_library(from_wheel):
    """With one of its own, each Error would leave the caller's count of exceptions wrong."""
    (library,) = from_wheel.site_packages().glob("quenchrt/sdk/lib*/libquench.so.*")
    assert "__cxa_throw@" in subprocess.check_output(["nm", "-Du", library], text=True)


def test_no_file_of_the_wheel_searches_the_builders_folders(from_wheel):
    files = [path for path in from_wheel.site_packages().glob("quenchrt/**/*") if path.is_file()]
    programs = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    dynamic = subprocess.check_output(["readelf", "-d", *programs], text=True)
    folders = ":".join(re.findall(r"PATH\).*\[(.*)\]", dynamic)).split(":")
    assert all(folder.startswith("$ORIGIN") for folder in folders)


def test_the_wheels_module_keeps_to_itself(from_wheel):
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
        "librt",
    }


@pytest.mark.parametrize("order", ["quenchrt, torch, onnxruntime", "onnxruntime, torch, quenchrt"])
def test_the_wheel_works_beside_torch_and_onnxruntime(from_wheel, order):
    borrow_them = f"import sys; sys.path.append({sysconfig.get_path('platlib')!r})\n"
    from_wheel.run("python", "-c", f"{borrow_them}import {order}{MAIN_JOB}{OTHERS_AGREE}")
