"""The C++ SDK as users get it: installed, moved, and used by a project outside the tree."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parents[2]
MODEL = ROOT / "examples/classifier.onnx"


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def test_the_example_builds_outside_the_tree_and_is_right(prefix, tmp_path):
    source = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    plan = tmp_path / "classifier.plan"
    printed = run(tmp_path / "classify", MODEL, plan).stdout

    images = np.ones((2, 3, 32, 32), np.float32)
    images[0] = -1
    (expected,) = onnxruntime.InferenceSession(MODEL).run(None, {"images": images})
    found = np.array(re.findall(r"class (\d+) with probability (\S+)", printed), float)
    np.testing.assert_allclose(found, np.c_[expected.argmax(1), expected.max(1)], rtol=2e-3)

    assert "fp16" in run(prefix / "bin/quench", "inspect", plan).stdout
    # An Error crosses from the library to the program's own handler.
    refusal = run(tmp_path / "classify", tmp_path / "absent.onnx", plan, status=2).stderr
    assert re.search("classify: .*absent.onnx", refusal)


def test_the_headers_are_standard_cpp17(tmp_path):
    includes = (f"#include <quench/{path.name}>\n" for path in ROOT.glob("include/quench/*.h"))
    use = """void use(quench::Context& context, const std::vector<const void*>& inputs, void* y) {
        void* outputs[] = {y};
        context.enqueue(inputs, outputs, nullptr);
        context.run({inputs.data(), 1}, [y](size_t, const quench::Dims&) { return y; });
    }"""
    source = tmp_path / "use.cpp"
    source.write_text("".join(includes) + use)
    flags = "-std=c++17", "-pedantic-errors", "-fsyntax-only", f"-I{ROOT}/include"
    run(os.environ.get("CXX", "c++"), *flags, source, ROOT / "examples/cpp/classify.cpp")


def test_the_compiling_helper_lies_beside_the_library_and_the_programs(prefix):
    (library,) = prefix.glob("lib*/**/libquench.so")
    for folder in library.parent, prefix / "bin":
        assert "Quench starts this" in run(folder / "quench-nvrtc", status=1).stderr


def test_the_library_exports_what_its_headers_declare_and_no_more(prefix):
    (library,) = prefix.glob("lib*/**/libquench.so")
    symbols = run("nm", "-DC", "--defined-only", "--format=just-symbols", library).stdout
    headers = "".join(path.read_text() for path in prefix.glob("include/quench/*.h"))
    code = re.sub(r"//.*", "", headers)

    scopes = set(re.findall(r"^(?:\w[\w ]* for )?quench::(\w+)", symbols, re.MULTILINE))
    others = {symbol for symbol in symbols.splitlines() if "quench::" not in symbol}
    assert others == {"quench_nvinfer_library", "quench_plugin_registry_1"}
    assert scopes <= set(re.findall(r"\w+", code))
    functions = set(re.findall(r"^\w[^(\n=]* (\w+)\([^{]*?\);", code, re.MULTILINE))
    assert {"version", "to_json", "Engine", "Context", "Model"} <= scopes
    assert functions <= scopes
