"""No command replaces a file that it needs, or one of another kind."""

import os
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import quenchrt
from quenchrt import _native, pytrt

pytestmark = pytest.mark.usefixtures("auto_device")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def status_of(command):
    name, *arguments = shlex.split(command)
    run = _native.run_cli if name == "quench" else _native.run_trtexec
    return run([argument.encode() for argument in arguments])


@pytest.fixture(autouse=True)
def folder(dense, tmp_path, monkeypatch):
    """A model with external data, its plan, inputs and scales, and other names for some."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(dense.path), dense.path, save_as_external_data=True, location="weights")
    quenchrt.build("model.onnx", device="cpu").save("old.plan")
    os.makedirs("samples/first")
    os.makedirs("dump/default")
    for name in "y.npy", "samples/first/x.npy":
        np.save(name, dense.input(1))
    dense.input(1).tofile("x.bin")
    Path("scales").write_text("TRT-8601-EntropyCalibration2\nx: 3d000000\n")
    os.symlink("weights", "soft")
    os.link("model.onnx", "hard")
    os.symlink("new", "dangling")
    os.symlink(".", "here")
    os.symlink("../../weights", "dump/default/schedule.txt")


BUILD = "quench build model.onnx"
INT8 = f"{BUILD} --precision int8 --samples samples"
TRTEXEC = "trtexec --onnx=model.onnx --shapes=x:1x32 --duration=0 --warmUp=0"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{BUILD} -o weights", "overwrite the model's external data"),
        (f"{BUILD} -o soft", "overwrite the model's external data"),
        (f"{BUILD} -o hard", "overwrite the model"),
        (f"{BUILD} -o here/samples/../model.onnx", "overwrite the model"),
        (f"{BUILD} -o new --timing-cache model.onnx", "overwrite the model"),
        (f"{BUILD} -o new --timing-cache weights", "overwrite the model's external data"),
        (f"{BUILD} -o new --timing-cache old.plan", "is a plan, not a timing cache"),
        (f"{BUILD} -o new --timing-cache here/new", "different names"),
        (f"{BUILD} -o new --timing-cache dangling", "different names"),
        (f"{BUILD} -o new --timing-cache absent/timings", "no folder"),
        (f"{BUILD} -o new --dump new", "different names"),
        (f"{BUILD} -o new --dump dump", "overwrite the model's external data"),
        (f"{BUILD} -o samples", "is a folder"),
        (f"{INT8} -o samples/first/x.npy", "overwrite the sample"),
        (f"{INT8} -o scales --calibration-cache scales", "overwrite the calibration cache"),
        (f"{INT8} -o new --calibration-cache new", "different names"),
        (f"{INT8} -o new --calibration-cache old.plan", "not a calibration cache"),
        ("quench build old.plan -o old.plan", "overwrite the original plan"),
        ("quench inspect old.plan --timing-cache model.onnx", "is a model, not a timing cache"),
        ("quench run model.onnx --input x=y.npy -o .", "overwrite the input"),
        ("quench run old.plan --input x=y.npy -o absent/..", "overwrite the input"),
        ("quench run old.plan --input x=y.npy -o x.bin", "is a file"),
        ("quench check old.plan --samples y.npy --timing-cache y.npy", "overwrite the sample"),
        ("quench bench old.plan --input x=y.npy --timing-cache y.npy", "overwrite the input"),
        ("quench profile model.onnx --trace weights", "overwrite the model's external data"),
        ("quench profile old.plan --input x=y.npy -o y.npy", "overwrite the input"),
        (f"{TRTEXEC} --saveEngine=soft", "overwrite the model's external data"),
        (f"{TRTEXEC} --timingCacheFile=hard", "overwrite the model"),
        (f"{TRTEXEC} --timingCacheFile=old.plan", "is a plan, not a timing cache"),
        (f"{TRTEXEC} --exportLayerInfo=model.onnx", "overwrite the model"),
        (f"{TRTEXEC} --loadInputs=x:x.bin --exportOutput=x.bin", "overwrite --loadInputs"),
        (f"{TRTEXEC} --int8 --calib=scales --exportProfile=scales", "overwrite --calib"),
        (f"{TRTEXEC} --saveEngine=new --exportTimes=./new", "different names"),
        ("trtexec --loadEngine=old.plan --exportTimes=old.plan", "overwrite --loadEngine"),
    ],
)
def test_a_command_that_would_lose_a_file_is_refused(command, message, capfd):
    before = contents()
    assert status_of(command) != 0
    assert message in capfd.readouterr().err
    assert contents() == before


def test_earlier_results_are_replaced_and_devices_shared():
    for _ in range(2):
        assert status_of(f"{INT8} -o old.plan --timing-cache t --calibration-cache c") == 0
        assert status_of("quench run model.onnx --input x=y.npy -o out --dump out") == 0
    assert quenchrt.load("old.plan").precision == "int8"
    assert status_of(f"{TRTEXEC} --exportTimes=/dev/null --exportOutput=/dev/null") == 0


@pytest.mark.parametrize(
    "command", [f"{BUILD} -o /dev/null --timing-cache=x.bin", f"{TRTEXEC} --timingCacheFile=x.bin"]
)
def test_a_foreign_timing_cache_is_left_alone(command, capfd):
    before = contents()
    assert status_of(command) == 0
    assert "neither used nor replaced" in capfd.readouterr().err
    assert contents() == before


def test_an_engine_is_not_saved_over_its_sources(monkeypatch):
    before = contents()
    engine = quenchrt.build("model.onnx", "int8", samples="samples")
    with pytest.raises(quenchrt.Error, match="would overwrite"):
        quenchrt.build("model.onnx", dump="dump")
    with monkeypatch.context() as patch:
        patch.chdir("samples")
        for path in "../model.onnx", "../hard", "../soft", "first/x.npy":
            with pytest.raises(quenchrt.Error, match="would overwrite"):
                engine.save(path)
    assert contents() == before

    os.remove("model.onnx")
    for _ in range(2):
        engine.save("model.onnx")


def test_pytrt_replaces_only_an_engine_file():
    before = contents()
    for path in "model.onnx", "weights", "y.npy":
        with pytest.warns(UserWarning, match="neither used nor replaced"):
            pytrt.Trt().CreateEngine("model.onnx", path)
    assert contents() == before

    Path("old.plan").write_bytes(before[Path("old.plan")][:100])
    with pytest.warns(UserWarning, match="cut short"):
        pytrt.Trt().CreateEngine("model.onnx", "old.plan")
    quenchrt.load("old.plan")
