"""Runs published models on Quench and on ONNX Runtime, and compares the results."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import quenchrt
from bench.published import exports, speech
from bench.published.case import Case, Source

DOWNLOADED = {
    "piper": speech.piper,
    "kokoro": speech.kokoro,
    "kokoro-given-phase": speech.kokoro_given_phase,
}
MODELS: dict[str, Callable[[Source], Case]] = DOWNLOADED | {
    "whisper-tiny": exports.whisper,
    "distilgpt2": exports.distilgpt2,
    "t5-small": exports.t5,
    "dinov2-small": exports.dinov2,
    "detr-resnet-50": exports.detr,
    "mask-rcnn": exports.mask_rcnn,
}


def error_of(got: NDArray[Any], expected: NDArray[Any]) -> float:
    """Relative, in the L2 norm. Infinite if the forms differ, or any integers do."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(got, expected) else np.inf
    difference = np.linalg.norm(got.astype(float) - expected)
    return float(np.nan_to_num(difference / (np.linalg.norm(expected) or 1), nan=np.inf))


def check(name: str, case: Case, device: str, effort: int) -> bool:
    start = time.perf_counter()
    engine = quenchrt.build(case.path, "fp32", device=device, effort=effort)
    print(f"{name}: built for {engine.device} in {time.perf_counter() - start:.1f} s", flush=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(case.path, options, ["CPUExecutionProvider"])
    passed = True
    for feeds in case.runs:
        expected = session.run(None, feeds)
        got = engine.run(feeds)
        error = max(map(error_of, got.values(), expected))
        fits = error < np.inf if case.tolerance is None else error <= case.tolerance
        passed &= fits
        verdict = "WRONG" if not fits else "ok" if case.tolerance else "values are not compared"
        name, first = next(iter(got.items()))
        print(f"  {name} {list(first.shape)}: error {error:.1e}, {verdict}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.published", description=__doc__)
    option = parser.add_argument
    option("models", nargs="*", help=f"of {', '.join(MODELS)} (default: all)")
    option("--device", default="auto")
    option("--random-weights", action="store_true", help="download nothing")
    option("--effort", type=int, default=3, help="how hard Quench tunes")
    option("--work", type=Path, default=Path("build/published"), help="for the exported files")
    args = parser.parse_args()
    known = [name for name in MODELS if not (args.random_weights and name in DOWNLOADED)]
    if unknown := set(args.models) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose among {', '.join(known)}")

    args.work.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.models or known:
        path = args.work / f"{name}{'-random' if args.random_weights else ''}.onnx"
        case = MODELS[name](Source(path, not args.random_weights))
        try:
            passed = check(name, case, args.device, args.effort)
        except quenchrt.Error as error:
            print(f"{name}: refused: {error}")
            passed = False
        if not passed:
            failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "all match ONNX Runtime")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
