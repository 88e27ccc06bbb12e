"""Times loading a plan and refitting every weight, and measures the host's private memory."""

import argparse
import math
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

import onnx
import torch
from torch import Tensor

import quenchrt
from bench.cases import EngineSpec, engines_for, select
from bench.export import export_graph
from bench.measure import error_limit, relative_error, synchronize
from bench.models import WORKLOADS
from bench.pytorch import exact_outputs

T = TypeVar("T")
_REPEATS = 3
_ERROR_MARGIN = 1.5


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


def save(graph: onnx.ModelProto, weights: dict[str, Tensor], path: Path) -> None:
    """Writes the graph with these of its inputs as initializers, in a file beside it."""
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    del model.graph.input[:]
    model.graph.input.extend(entry for entry in graph.graph.input if entry.name not in weights)
    data = path.with_suffix(".data")
    with data.open("wb") as file:
        for name, weight in weights.items():
            array = weight.cpu().contiguous().numpy()
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            entry = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
            entry.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                entry.external_data.add(key=key, value=str(value))
            file.write(array.data)
    path.write_bytes(model.SerializeToString())


def measure(spec: EngineSpec, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    workload, device = WORKLOADS[spec.workload](options.small), options.device
    home = device if workload.slow_to_trace else "cpu"
    with torch.device(home):
        module = workload.module().to(home)
    exported = (options.graphs or folder) / f"{spec.workload}{'-small' * options.small}.onnx"
    if not exported.exists():
        exported.parent.mkdir(parents=True, exist_ok=True)
        export_graph(workload, module, exported, home)
    graph = onnx.load(exported)
    state = module.state_dict() | dict(module.named_buffers())
    weights = {entry.name: state[entry.name] for entry in graph.graph.input if entry.name in state}
    sizes = {axis: span.opt for axis, span in spec.profiles[0].items()}
    feeds = {name: feed.to(device) for name, feed in workload.feeds(sizes).items()}
    profiles = [workload.profile(ranges) for ranges in spec.profiles if ranges] or None
    path, plan = folder / "model.onnx", folder / "model.plan"

    def build() -> quenchrt.Engine:
        return quenchrt.build(path, spec.precision, profiles, device, effort=options.effort)

    def load() -> quenchrt.Engine:
        return quenchrt.load(plan, device, ignore_code=False)

    # The first build starts CUDA's libraries, and fills the cache.
    save(graph, weights, path)
    build().save(plan)
    loads = [timed(load)[1] for _ in range(_REPEATS - 1)]
    engine, seconds = timed(load)
    loads.append(seconds)

    for weight in weights.values():
        if weight.is_floating_point() and weight.numel() > 1:
            weight *= 1 + torch.randn_like(weight) / 10  # As fine-tuning might.
    save(graph, weights, path)
    before = private_bytes()
    fresh, peak = with_peak(build)
    held = private_bytes() - before

    given = {name: weight.to(device) for name, weight in weights.items()}
    synchronize(device)
    refits = [timed(lambda: engine.refit(given)) for _ in range(1 + _REPEATS)]
    size = sum(weight.nbytes for weight in weights.values())
    exact = exact_outputs(workload, module, {name: feed.to(home) for name, feed in feeds.items()})
    errors = [relative_error(each.run(feeds).values(), exact) for each in (engine, fresh)]
    limit = error_limit(workload, spec.precision, half_error=math.inf)
    return {
        "Engine": spec.name,
        "Weights, MB": f"{size / 1e6:.0f}",
        "Build's peak": f"{(peak - before) / size:.2f}x",
        "Held": f"{held / size:.2f}x",
        "Load, s": f"{statistics.median(loads):.2f}",
        "First refit, s": f"{refits[0][1]:.2f}",
        "Refit, s": f"{statistics.median(seconds for _, seconds in refits[1:]):.3f}",
        "Rebuilt": next((report.reason for report, _ in refits if report.rebuilt), "no"),
        "Refit's error": f"{errors[0]:.1e}",
        "Fresh build's": f"{errors[1]:.1e}",
        "Matches": "yes" if errors[0] <= min(_ERROR_MARGIN * errors[1], limit) else "NO",
    }


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.weights", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["ten"], help="groups, workloads or patterns")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="use the small forms of the models")
    parser.add_argument("--effort", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="for the files")
    parser.add_argument(
        "--graphs", type=Path, help="a folder that keeps the exports, which have no weights"
    )
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["QUENCH_CACHE"] = str(options.work / "caches" / "weights")

    all_match = True
    for position, (spec, _) in enumerate(engines_for(select(options.cases), options.small, False)):
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            # What an earlier engine left on the heap would hide what this one takes.
            arguments = spec, options, Path(folder)
            row = in_new_process(measure, *arguments) if position else measure(*arguments)
        if position == 0:
            print("| " + " | ".join(row) + " |\n" + "| --- " * len(row) + "|")
        print("| " + " | ".join(row.values()) + " |", flush=True)
        all_match &= row["Matches"] == "yes"
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
