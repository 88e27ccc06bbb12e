"""What it costs when every call brings a new shape and new pointers, and how memory grows."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

from bench.cases import EngineSpec
from bench.engine import Engine
from bench.report import Column, Report, Row, noting_failure
from bench.session import Session, together
from bench.worker import Worker
from bench.workload import Range

_CALLS = 500

_TIME_COLUMNS = (
    Column("workload", "workload", width=15),
    Column("calls", "calls"),
    Column("changing_ms", "changing ms", ".1f"),
    Column("repeated_ms", "repeated ms", ".1f"),
    Column("slowdown", "slowdown", ".2f"),
    Column("longest_call_ms", "longest call ms", ".2f"),
    Column("longest_stall_ms", "longest stall ms", ".2f"),
)
_MEMORY_COLUMNS = (
    Column("workload", "workload", width=15),
    Column("length", "length"),
    Column("weights_mib", "weights MiB", ".0f"),
    Column("arena_mib", "arena MiB", ".1f"),
    Column("beyond_weights_mib", "GPU beyond weights MiB", ".0f"),
)


def _growing(span: Range) -> list[int]:
    """A cache that gains one token with each call."""
    first = max(span.min, span.opt - _CALLS // 2)
    return list(range(first, min(first + _CALLS, span.max + 1)))


def _scattered(span: Range) -> list[int]:
    """Utterances of any length, with each order of magnitude as likely as the next."""
    draw = random.Random(0).uniform
    return [round(math.exp(draw(math.log(span.min), math.log(span.max)))) for _ in range(_CALLS)]


LENGTHS: dict[str, Callable[[Range], list[int]]] = {
    "decoder-step": _growing,
    "estimator": _scattered,
}


def run(session: Session, workloads: Sequence[str], effort: int | None, report: Report) -> None:
    rows: dict[str, Row] = {name: {"workload": name, "problems": []} for name in workloads}
    engines = together([partial(_build, session, name, effort, row) for name, row in rows.items()])

    report.start_table(_TIME_COLUMNS)
    for (name, row), engine in zip(rows.items(), engines, strict=True):
        if engine:
            workload = session.store.workload(name)
            lengths = LENGTHS[name](workload.ranges["length"])
            sequence = [{**workload.opt_sizes(), "length": length} for length in lengths]
            with noting_failure(row), engine:
                row.update(engine.call(Engine.time_changing_shapes, sequence), calls=len(sequence))
        report.add(row)

    if "estimator" in rows and not rows["estimator"]["problems"]:
        report.start_table(_MEMORY_COLUMNS)
        _measure_memory(session, "estimator", report)


def _spec(session: Session, name: str) -> EngineSpec:
    workload = session.store.workload(name)
    return EngineSpec(f"{name}-{workload.precision}", name, workload.precision, [workload.ranges])


def _build(session: Session, name: str, effort: int | None, row: Row) -> Worker[Engine] | None:
    with noting_failure(row):
        engine = session.start_engine(_spec(session, name), (), cold=False)
        engine.call(Engine.build, effort)
        engine.call(Engine.save)
        return engine
    return None


def _measure_memory(session: Session, name: str, report: Report) -> None:
    spec = _spec(session, name)
    longest = session.store.workload(name).ranges["length"].max
    for length in (longest // 4, longest // 2, longest):
        row: Row = {"workload": name, "length": length, "problems": []}
        with noting_failure(row), session.start_engine(spec, (), cold=False) as engine:
            row.update(engine.call(Engine.load_and_measure_memory, {"length": length}))
        report.add(row)
