"""Times Quench beside ONNX Runtime and OpenVINO on the CPU, in float32."""

import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.cases import Case
from bench.measure import relative_error
from bench.report import Column, Report, Row, judge_error, noting_failure
from bench.session import Session
from bench.store import Store

Arrays = Mapping[str, Any]
Call = Callable[[], Sequence[Any]]

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.05
"""Between turns, for the last runtime's threads to stop spinning."""

_COLUMNS = (
    Column("case", "case", width=15),
    Column("quench_ms", "Quench ms", ".2f"),
    Column("onnxruntime_ms", "ONNX Runtime ms", ".2f"),
    Column("openvino_ms", "OpenVINO ms", ".2f"),
    Column("onnxruntime_ratio", "over ORT", ".2f"),
    Column("openvino_ratio", "over OV", ".2f"),
    Column("error", "from ORT", ".1e"),
)


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    cpu_time: bool


def _quench(model: Path, feeds: Arrays, threads: int) -> Call:
    os.environ["QUENCH_THREADS"] = str(threads)
    import quenchrt

    shapes = {name: array.shape for name, array in feeds.items()}
    engine = quenchrt.build(model, "fp32", shapes, "cpu")
    return lambda: list(engine.run(feeds).values())


def _onnxruntime(model: Path, feeds: Arrays, threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def _openvino(model: Path, feeds: Arrays, threads: int) -> Call:
    # Without this package, importing it reports nothing to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


@dataclass(frozen=True)
class Race:
    """Lives in a worker. The runtimes take turns, so that all meet the same disturbances."""

    store: Store
    options: Options

    def run(self, case: Case) -> Row:
        workload = self.store.workload(case.workload)
        feeds = {name: x.numpy() for name, x in workload.feeds(case.sizes_in(workload)).items()}
        arguments = self.store.model_path(case.workload), feeds, self.options.threads
        calls = {"quench": _quench(*arguments), "onnxruntime": _onnxruntime(*arguments)}
        row: Row = {"error_limit": 3e-3 if workload.half_parts else 1e-4}
        if importlib.util.find_spec("openvino"):
            try:
                calls["openvino"] = _openvino(*arguments)
            except RuntimeError as error:
                row["openvino_refusal"] = str(error)

        outputs = {name: list(map(torch.tensor, call())) for name, call in calls.items()}
        row["error"] = relative_error(outputs["quench"], outputs["onnxruntime"])
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(self.options.rounds):
            for name, call in calls.items():
                times[name] += self._turn(call)
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        row |= {f"{name}_ms": median for name, median in medians.items()}
        ours = medians.pop("quench")
        return row | {f"{name}_ratio": median / ours for name, median in medians.items()}

    def _turn(self, call: Call) -> list[float]:
        clock = time.process_time if self.options.cpu_time else time.perf_counter
        time.sleep(_PAUSE_SECONDS)
        times: list[float] = []
        while sum(times) < 1e3 * _TURN_SECONDS:
            start = clock()
            call()
            times.append(1e3 * (clock() - start))
        return times


def run(session: Session, cases: Sequence[Case], options: Options, report: Report) -> None:
    report.start_table(_COLUMNS)
    rows = []
    for case in cases:
        row: Row = {"case": case.name, "threads": options.threads, "problems": []}
        with noting_failure(row):
            session.export(case.workload)
            with session.worker(f"cpu-{case.name}", Race(session.store, options)) as race:
                row |= race.call(Race.run, case)
            judge_error(row)
        report.add(row)
        rows.append(row)
    for peer, title in ("onnxruntime", "ONNX Runtime"), ("openvino", "OpenVINO"):
        if ratios := [row[f"{peer}_ratio"] for row in rows if f"{peer}_ratio" in row]:
            heading = f"Speed over {title}, geometric mean of {len(ratios)}"
            report.conclude(f"{peer}_ratio", heading, statistics.geometric_mean(ratios))
