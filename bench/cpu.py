"""Times Quench beside ONNX Runtime and OpenVINO on the CPU, in float32 and on INT8 files."""

import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.cases import Case
from bench.measure import relative_error
from bench.quantize import quantize
from bench.report import Column, Report, Row, judge_error, noting_failure
from bench.session import Session, together
from bench.store import Store, atomically
from bench.worker import Worker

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
_INT8_COLUMNS = (
    Column("case", "case", width=15),
    Column("quench_ms", "INT8 ms", ".2f"),
    Column("float32_ms", "float32 ms", ".2f"),
    Column("onnxruntime_ms", "ORT INT8 ms", ".2f"),
    Column("float32_ratio", "over float32", ".2f"),
    Column("onnxruntime_ratio", "over ORT", ".2f"),
    Column("error", "from float32", ".1e"),
    Column("onnxruntime_error", "ORT's error", ".1e"),
)
_PEERS = {"float32": "float32", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    cpu_time: bool
    int8: bool
    at_once: int
    """How many cases are prepared together, and so held in memory."""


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


def _outputs(call: Call) -> list[torch.Tensor]:
    return list(map(torch.tensor, call()))


@dataclass(frozen=True)
class Race:
    """Lives in a worker. The runtimes take turns, so that all meet the same disturbances."""

    store: Store
    options: Options
    calls: dict[str, Call] = field(default_factory=dict)

    def prepare(self, case: Case) -> Row:
        """Builds the case in each runtime, runs it once, and gives the errors."""
        workload = self.store.workload(case.workload)
        feeds = {name: x.numpy() for name, x in workload.feeds(case.sizes_in(workload)).items()}
        model = self.store.model_path(case.workload)
        if self.options.int8:
            return self._prepare_int8(model, feeds)
        arguments = model, feeds, self.options.threads
        self.calls.update(quench=_quench(*arguments), onnxruntime=_onnxruntime(*arguments))
        row: Row = {"error_limit": 3e-3 if workload.half_parts else 1e-4}
        if importlib.util.find_spec("openvino"):
            try:
                self.calls["openvino"] = _openvino(*arguments)
            except RuntimeError as error:
                row["openvino_refusal"] = str(error)
        outputs = {name: _outputs(call) for name, call in self.calls.items()}
        return row | {"error": relative_error(outputs["quench"], outputs["onnxruntime"])}

    def _prepare_int8(self, model: Path, feeds: Arrays) -> Row:
        """Ties round either way and then spread, so each runtime is compared with float32."""
        quantized = model.with_name("int8.onnx")
        if not quantized.exists():
            with atomically(quantized) as path:
                quantize(model, path, feeds)
        self.calls.update(
            quench=_quench(quantized, feeds, self.options.threads),
            float32=_quench(model, feeds, self.options.threads),
            onnxruntime=_onnxruntime(quantized, feeds, self.options.threads),
        )
        outputs = {name: _outputs(call) for name, call in self.calls.items()}
        theirs = relative_error(outputs["onnxruntime"], outputs["float32"])
        ours = relative_error(outputs["quench"], outputs["float32"])
        return {"error": ours, "onnxruntime_error": theirs, "error_limit": 1.5 * theirs}

    def run(self) -> Row:
        times: dict[str, list[float]] = {name: [] for name in self.calls}
        for _ in range(self.options.rounds):
            for name, call in self.calls.items():
                times[name] += self._turn(call)
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        row = {f"{name}_ms": median for name, median in medians.items()}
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


def _prepare(session: Session, race: Worker[Race], case: Case) -> Row:
    row: Row = {"case": case.name, "problems": []}
    with noting_failure(row):
        session.export(case.workload)
        row |= race.call(Race.prepare, case)
        judge_error(row)
    return row


def _measure(session: Session, cases: Sequence[Case], options: Options) -> Iterator[Row]:
    """Prepares the cases together, and then times each alone."""
    with ExitStack() as stack:
        races = [
            stack.enter_context(session.worker(f"cpu-{case.name}", Race(session.store, options)))
            for case in cases
        ]
        pairs = zip(races, cases, strict=True)
        rows = together([partial(_prepare, session, *pair) for pair in pairs])
        for race, row in zip(races, rows, strict=True):
            if "error" in row:
                with noting_failure(row):
                    row |= race.call(Race.run)
            yield row | {"threads": options.threads}


def run(session: Session, cases: Sequence[Case], options: Options, report: Report) -> None:
    report.start_table(_INT8_COLUMNS if options.int8 else _COLUMNS)
    rows = []
    for first in range(0, len(cases), options.at_once):
        for row in _measure(session, cases[first : first + options.at_once], options):
            report.add(row)
            rows.append(row)
    for peer, title in _PEERS.items():
        if ratios := [row[f"{peer}_ratio"] for row in rows if f"{peer}_ratio" in row]:
            heading = f"Speed over {title}, geometric mean of {len(ratios)}"
            report.conclude(f"{peer}_ratio", heading, statistics.geometric_mean(ratios))
