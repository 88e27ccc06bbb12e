"""Quench declares what it uses of cuBLASLt. NVIDIA's header, which torch brings, is the judge."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

OURS = Path(__file__).resolve().parents[3] / "src/cuda/libraries/cublaslt_api.h"
INCLUDES = [
    Path(sysconfig.get_path("purelib"), "nvidia/cu13/include"),
    Path("/usr/local/cuda/include"),
]


def printed_with(header, expressions, folder):
    lines = "".join(f'std::cout << "{each} " << {each} << "\\n";\n' for each in expressions)
    source = (
        f'#include "{header}"\n#include <iostream>\n#include <typeinfo>\nint main() {{ {lines} }}'
    )
    flags = [f"-I{include}" for include in INCLUDES]
    command = os.environ.get("CXX", "c++"), *flags, "-xc++", "-", "-o", folder / "print"
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output([folder / "print"], text=True).splitlines()


def test_every_declaration_is_nvidias(tmp_path):
    for needed in "cublasLt.h", "crt/host_defines.h", "nv/target":
        if not any((include / needed).exists() for include in INCLUDES):
            pytest.skip(f"needs CUDA's {needed}")
    code = re.sub("//.*", "", OURS.read_text())
    expressions = re.findall(r"\bCUBLAS\w+", code)
    expressions += [f"sizeof({name})" for name in re.findall(r"\b(?:enum|struct) (\w+) [:{]", code)]
    expressions += [f"typeid({name}).name()" for name in re.findall(r"(cublas\w+)\(", code)]
    for name, body in re.findall(r"struct (\w+) {(.*?)}", code, re.DOTALL):
        fields = re.findall(r"(\w+)(?:\[\d+\])?;", body)
        expressions += [f"offsetof({name}, {field})" for field in fields]
    ours = printed_with(OURS, expressions, tmp_path)
    assert len(ours) > 50 and ours == printed_with("cublasLt.h", expressions, tmp_path)
