"""Times loading a plan and refitting every weight, and measures the host's private memory."""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from onnx import numpy_helper

import quenchrt
from bench.cases import EngineSpec, engines_for, select
from bench.store import Store

T = TypeVar("T")
Profiles = list[dict[str, Any]]
_REPEATS = 3


def private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def with_peak(work: Callable[[], T]) -> tuple[T, int]:
    """The result, and the most private memory that was seen meanwhile."""
    samples, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return work(), max(samples)
    finally:
        done.set()
        watcher.join()


def perturb(model: onnx.ModelProto, device: str) -> dict[str, torch.Tensor]:
    """Changes the model's float weights by about a tenth, as fine-tuning might, and gives them."""
    weights = {}
    for initializer in model.graph.initializer:
        weight = torch.tensor(numpy_helper.to_array(initializer), device=device)
        if weight.is_floating_point() and weight.numel() > 1:
            weight *= 1 + torch.randn_like(weight) / 10
            initializer.CopyFrom(numpy_helper.from_array(weight.cpu().numpy(), initializer.name))
        weights[initializer.name] = weight
    return weights


def measure(
    path: Path,
    precision: str,
    profiles: Profiles,
    feeds: dict[str, Any],
    device: str = "auto",
    effort: int = 3,
) -> dict[str, Any]:
    def build(model: Path) -> quenchrt.Engine:
        return quenchrt.build(model, precision, profiles, device, effort=effort)

    # The first build starts CUDA and its libraries, and fills the cache.
    plan = build(path).serialize()
    before = private_bytes()
    engine, peak = with_peak(lambda: build(path))
    held = private_bytes() - before
    with tempfile.TemporaryDirectory() as name:
        saved, changed = Path(name, "model.plan"), Path(name, "changed.onnx")
        saved.write_bytes(plan)
        loads = [
            timed(lambda: quenchrt.load(saved, device, ignore_code=False))[1]
            for _ in range(_REPEATS)
        ]
        model = onnx.load(path)
        weights = perturb(model, engine.device)
        onnx.save(model, changed, save_as_external_data=True)
        fresh = build(changed).run(feeds)

    if engine.device != "cpu":
        torch.cuda.synchronize()
    refits = [timed(lambda: engine.refit(weights)) for _ in range(1 + _REPEATS)]
    size = sum(weight.numel() * weight.element_size() for weight in weights.values())
    differences = [
        np.linalg.norm(y.astype(float) - fresh[name]) / np.linalg.norm(fresh[name].astype(float))
        for name, y in engine.run(feeds).items()
    ]
    return {
        "Weights, MB": f"{size / 1e6:.0f}",
        "Build's peak": f"{(peak - before) / size:.2f}x",
        "Held": f"{held / size:.2f}x",
        "Load, s": f"{statistics.median(loads):.2f}",
        "First refit, s": f"{refits[0][1]:.2f}",
        "Refit, s": f"{statistics.median(seconds for _, seconds in refits[1:]):.3f}",
        "Rebuilt": next((report.reason for report, _ in refits if report.rebuilt), "no"),
        "From a fresh build": f"{max(differences):.1e}",
    }


def measure_engine(store: Store, spec: EngineSpec, effort: int) -> dict[str, Any]:
    workload, path = store.workload(spec.workload), store.model_path(spec.workload)
    profiles = [workload.profile(ranges) for ranges in spec.profiles]
    sizes = {axis: span.opt for axis, span in spec.profiles[0].items()}
    feeds = {name: x.numpy() for name, x in workload.feeds(sizes).items()}
    return measure(path, spec.precision, profiles, feeds, store.device, effort)


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.weights", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["ten"], help="groups, workloads or patterns")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="use the small forms of the models")
    parser.add_argument("--effort", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="for the models")
    options = parser.parse_args()
    store = Store(options.work, options.small, "torchscript", options.device)
    os.environ["QUENCH_CACHE"] = str(store.cache("weights"))

    for position, (spec, _) in enumerate(engines_for(select(options.cases), store.small, False)):
        if not store.model_path(spec.workload).exists():
            in_new_process(store.make_model, spec.workload)
        row = {"Engine": spec.name} | in_new_process(measure_engine, store, spec, options.effort)
        if position == 0:
            print("| " + " | ".join(row) + " |\n" + "| --- " * len(row) + "|")
        print("| " + " | ".join(row.values()) + " |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
