"""Loads a plan in each way there is, and prints for each whether kernels reached an empty cache
folder, which they do when they are compiled. Argument: the model."""

import json
import os
import sys
import tempfile
from pathlib import Path

import quenchrt
import quenchrt.tensorrt as trt
from quenchrt import _native


def compiles(load, variable=""):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QUENCH_CACHE=folder, QUENCH_TRUST_CODE=variable)
        load()
        return any(Path(folder).iterdir())


def python(**options):
    return lambda: quenchrt.load("plan", **options).save("new.plan")


def command(run, line):
    def load():
        assert run(line.encode().split()) == 0

    return load


def tensorrt(allowed):
    def load():
        runtime = trt.Runtime(trt.Logger())
        runtime.engine_host_code_allowed = allowed
        assert runtime.deserialize_cuda_engine(Path("plan").read_bytes())

    return load


quenchrt.build(sys.argv[1], effort=0).save("plan")
quench, trtexec = "build plan -o new.plan", "--loadEngine=plan --skipInference"
untrusted = [
    compiles(python()),
    compiles(python(), "0"),
    compiles(python(ignore_code=True), "1"),
    compiles(command(_native.run_cli, quench)),
    compiles(command(_native.run_cli, f"{quench} --ignore-code"), "1"),
    compiles(command(_native.run_trtexec, trtexec)),
    compiles(tensorrt(False)),
]
trusted = [
    compiles(python(ignore_code=False)),
    compiles(python(), "1"),
    compiles(command(_native.run_cli, f"{quench} --trust-code")),
    compiles(command(_native.run_trtexec, f"{trtexec} --trustCode")),
    compiles(tensorrt(True)),
    compiles(tensorrt(False), "1"),
]
Path("compiled.json").write_text(json.dumps([untrusted, trusted]))
