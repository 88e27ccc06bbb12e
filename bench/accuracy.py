"""Compares Quench with exact float32 at each precision, over each workload's range of shapes."""

from collections.abc import Sequence
from functools import partial

from bench.cases import EngineSpec
from bench.engine import Engine
from bench.report import ERROR_COLUMNS, Column, Report, Row, judge_error, noting_failure
from bench.session import Session, together

PRECISIONS = ("fp32", "tf32", "fp16")

_COLUMNS = (
    Column("workload", "workload", width=21),
    Column("precision", "precision"),
    Column("shape", "sizes", width=14),
    *ERROR_COLUMNS,
    Column("error_limit", "limit", ".1e"),
)


def run(
    session: Session,
    workloads: Sequence[str],
    precisions: Sequence[str],
    effort: int | None,
    report: Report,
) -> None:
    report.start_table(_COLUMNS)
    # No time is reported, so the builds need not take turns.
    together(
        [
            partial(_sweep, session, name, precision, effort, report)
            for name in workloads
            for precision in precisions
        ]
    )


def _sweep(session: Session, name: str, precision: str, effort: int | None, report: Report) -> None:
    workload = session.store.workload(name)
    spec = EngineSpec(f"{name}-{precision}", name, precision, [workload.ranges])
    sweep = workload.sweep_sizes()
    whole: Row = {"workload": name, "precision": precision, "problems": []}
    with noting_failure(whole), session.start_engine(spec, sweep, cold=False) as engine:
        with session.job_slots:
            engine.call(Engine.build, effort)
        for sizes in sweep:
            shape = " x ".join(map(str, sizes.values())) or "fixed"
            row = {**whole, "sizes": sizes, "shape": shape, "problems": []}
            with noting_failure(row):
                row.update(engine.call(Engine.check, sizes))
                judge_error(row)
            report.add(row)
    if whole["problems"]:
        report.add(whole)
