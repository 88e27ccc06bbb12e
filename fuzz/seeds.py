"""Writes the files that the fuzzers start from, in a folder for each."""

import argparse
import contextlib
import shutil
import warnings
from pathlib import Path

import numpy as np
from onnx.backend.test.loader import load_model_tests

import quenchrt

GOLDEN = Path(__file__).resolve().parent.parent / "tests/engine/golden"
LARGEST_MODEL = 4096
MODELS_PER_PLAN = 25

CACHES = ["TRT-8601-EntropyCalibration2\r\nx: 3c010a14\r\n/a/b:0: 3d000000\r\n", "a\nb\n1500\n"]
FLAGS = [
    "x=1..8..32,3,224,224\n'a b'=2x3",
    "--onnx=m.onnx\n--minShapes=x:1x3,'y:0':2\n--optShapes=x:2x3,'y:0':2\n--maxShapes=x:4x3,'y:0':2",
    "--loadEngine=p\n--shapes=*:1,3,8\n--loadInputs=x:a.bin\n--percentile=50,99.9\n--duration=1",
    "--onnx=m\n--memPoolSize=workspace:2G\n--layerPrecisions=*:fp16,a:fp32\n--int8\n--calib=c",
    "--onnx=m\n--profile=1\n--inputIOFormats=fp16:chw\n--builderOptimizationLevel=5\n--warmUp=9",
]


def write_models(models: Path, plans: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for number, case in enumerate(cases):
        file = Path(case.model_dir or "") / "model.onnx"
        content = case.model.SerializeToString() if case.model else file.read_bytes()
        if len(content) > LARGEST_MODEL:
            continue
        (models / case.name).write_bytes(content)
        if number % MODELS_PER_PLAN == 0:
            with contextlib.suppress(quenchrt.Error):
                quenchrt.build(content, device="cpu").save(plans / case.name)


def write_arrays(folder: Path) -> None:
    table = np.arange(6).reshape(2, 3)
    for number, dtype in enumerate(["<f2", ">f4", "<f8", ">i8", "u1", "?"]):
        np.save(folder / f"{number}", table.astype(dtype, order="F" if number % 2 else "C"))
    np.savez(folder / "plain", x=table, y=np.float32(1))
    np.savez_compressed(folder / "compressed", x=table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name in "onnx", "plan", "cache", "npy", "flags":
        (root / name).mkdir(parents=True, exist_ok=True)
    write_models(root / "onnx", root / "plan")
    write_arrays(root / "npy")
    for file in GOLDEN.iterdir():
        shutil.copy(file, root / ("plan" if file.suffix == ".plan" else "cache"))
    for name, texts in ("cache", CACHES), ("flags", FLAGS):
        for number, text in enumerate(texts):
            (root / name / f"seed-{number}").write_text(text)


if __name__ == "__main__":
    main()
