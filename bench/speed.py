"""Times Quench beside PyTorch and TensorRT.

First everything is prepared at once: exports, references, PyTorch's compilations, and the engines'
builds, which take turns because tuning times kernels. Then, with the machine quiet, the cases are
timed one after another.
"""

import json
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.cases import SETS, Case, EngineSpec, engines_for, ratios_by_set
from bench.engine import Engine
from bench.pytorch import Peer
from bench.report import ERROR_COLUMNS, Column, Report, Row, judge_error, noting_failure
from bench.session import Session, together
from bench.tensorrt import TensorRt
from bench.worker import Worker, WorkerError
from bench.workload import Sizes

_COLUMNS = (
    Column("case", "case", width=21),
    Column("quench_ms", "Quench ms", ".3f"),
    Column("eager_ms", "eager ms", ".3f"),
    Column("compiled_ms", "compiled ms", ".3f"),
    Column("ratio", "ratio", ".2f"),
    Column("kernels", "kernels"),
    *ERROR_COLUMNS,
    Column("build_s", "build s", ".1f"),
    Column("load_s", "load s", ".2f"),
    Column("first_load_s", "first load s", ".2f"),
    Column("weights_mib", "weights MiB", ".0f"),
    Column("arena_mib", "arena MiB", ".0f"),
)
_TENSORRT_COLUMNS = (
    Column("tensorrt_ms", "TensorRT ms", ".3f"),
    Column("tensorrt_error", "its error", ".1e"),
    Column("tensorrt_build_s", "its build s", ".1f"),
)


@dataclass(frozen=True)
class Options:
    peer: bool
    tensorrt: str | None
    """The module that fills TensorRT's columns."""
    max_autotune: bool
    static: bool
    warm: bool
    builds: int
    replays: int
    effort: int | None
    profiles: Path | None


@dataclass
class _Run:
    """One case on its way through the benchmark."""

    case: Case
    sizes: Sizes
    row: Row
    engine: Worker[Engine] | None = None
    peer: Worker[Peer] | None = None
    compiled: bool = False
    tensorrt: Callable[[], Row] | None = None


def run(session: Session, cases: Sequence[Case], options: Options, report: Report) -> None:
    runs = {}
    for case in cases:
        workload = session.store.workload(case.workload)
        sizes = case.sizes_in(workload)
        row = {"case": case.name, "precision": workload.precision, "sizes": sizes, "problems": []}
        runs[case.name] = _Run(case, sizes, row)

    turns = threading.Semaphore(options.builds)
    tasks = [
        partial(_prepare_engine, session, spec, [runs[c.name] for c in served], options, turns)
        for spec, served in engines_for(cases, session.store.small, options.static)
    ]
    if options.peer:
        tasks += [partial(_prepare_peer, session, each, options) for each in runs.values()]
    together(tasks)

    report.start_table(_COLUMNS + _TENSORRT_COLUMNS if options.tensorrt else _COLUMNS)
    for each in runs.values():
        _time(each)
        if options.replays:
            _replay(each, options.replays)
        report.add(each.row)
    for name, ratios in ratios_by_set(each.row for each in runs.values()).items():
        title = f"Compiled / Quench over {len(ratios)} of the {len(SETS[name])} cases of '{name}'"
        mean = statistics.geometric_mean(ratios.values())
        report.conclude(f"{name}_mean_ratio", f"{title}, geometric mean", mean)
        report.conclude(f"{name}_least_ratio", f"{title}, least", min(ratios.values()))
    # Last, because a fault here would end a worker that still had a case to time.
    if options.profiles:
        for each in runs.values():
            _write_profile(session, each, options.profiles)


def _prepare_engine(
    session: Session,
    spec: EngineSpec,
    runs: Sequence[_Run],
    options: Options,
    turns: threading.Semaphore,
) -> None:
    rows = [each.row for each in runs]
    with noting_failure(*rows):
        sweep = [each.sizes for each in runs]
        engine = session.start_engine(spec, sweep, cold=not options.warm)
        engine.call(Engine.hold_feeds, sweep)
        with turns:
            built = engine.call(Engine.build, options.effort)
            for each in runs:
                each.row.update(built)
                with noting_failure(each.row):
                    _try_case(session, engine, each)

        engine.call(Engine.save)
        loaded = _load_afresh(session, spec)
        for row in rows:
            row.update(loaded)
        if options.tensorrt:
            with turns:
                _prepare_tensorrt(session, spec, runs, options.tensorrt)
    for each in runs:
        for problem in each.row["problems"]:
            session.say(f"{each.case.name}: {problem}")


def _try_case(session: Session, engine: Worker[Engine], run: _Run) -> None:
    row = run.row
    row.update(engine.call(Engine.check, run.sizes))
    judge_error(row)
    run.engine = engine
    rough = engine.call(Engine.time, run.sizes)["quench_ms"]
    row.update(engine.call(Engine.footprint, run.sizes))
    session.say(
        f"{run.case.name}: built in {row['build_s']:.1f} s, {row['kernels']} kernels, "
        f"error {row['error']:.1e}, {rough:.3f} ms on the busy machine"
    )


def _load_afresh(session: Session, spec: EngineSpec) -> Row:
    with session.worker(f"load-{spec.name}", Engine(session.store, spec)) as loader:
        loader.call(Engine.start, session.store.cache(f"load-{spec.name}"), cold=True)
        return loader.call(Engine.load)


def _prepare_tensorrt(
    session: Session, spec: EngineSpec, runs: Sequence[_Run], module: str
) -> None:
    worker = session.worker(f"tensorrt-{spec.name}", TensorRt(module, session.store, spec))
    built = worker.call(TensorRt.build)
    session.say(f"{spec.name}: TensorRT {built['tensorrt_version']} is ready")
    for profile, each in enumerate(runs):
        each.row.update(built)
        each.tensorrt = partial(worker.call, TensorRt.measure, profile, each.sizes)


def _prepare_peer(session: Session, run: _Run, options: Options) -> None:
    store, case = session.store, run.case
    autotune = options.max_autotune and case.workload == "decoder-step"
    with noting_failure(run.row), session.job_slots:
        state = Peer(case.workload, store.small, run.sizes, store.device)
        peer = session.worker(f"pytorch-{case.name}", state)
        peer.call(Peer.load)
        run.peer = peer
        graphs = peer.call(Peer.compile, store.cache("inductor"), autotune)
        run.compiled = True
        run.row.update(max_autotune=autotune, compiled_graphs=graphs)
        if graphs != 1:
            run.row["problems"].append(f"torch.compile made {graphs} graphs, which slows it")
        session.say(f"{case.name}: torch.compile is ready")


def _time(run: _Run) -> None:
    row = run.row
    if run.engine:
        with noting_failure(row):
            row.update(run.engine.call(Engine.time, run.sizes))
            row.update(run.engine.call(Engine.time_load))
    if run.tensorrt:
        with noting_failure(row):
            row.update(run.tensorrt())
    if run.peer:
        with noting_failure(row), run.peer:
            if run.compiled:
                row["compiled_ms"] = run.peer.call(Peer.compiled_ms)
            row["eager_ms"] = run.peer.call(Peer.eager_ms)
    if "quench_ms" in row and "compiled_ms" in row:
        row["ratio"] = row["compiled_ms"] / row["quench_ms"]


def _replay(run: _Run, count: int) -> None:
    if not run.engine:
        return
    with noting_failure(run.row):
        differing = run.engine.call(Engine.differing_replays, run.sizes, count)
        run.row.update(replays=count, differing_replays=differing)
        if differing:
            run.row["problems"].append(f"{differing} of {count} replays gave other bits")


def _write_profile(session: Session, run: _Run, folder: Path) -> None:
    if not run.engine:
        return
    try:
        steps = run.engine.call(Engine.profile, run.sizes)
    except WorkerError as error:
        session.say(f"{run.case.name}: {error}")
        return
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(step) for step in steps)
    (folder / f"{run.case.name}.json").write_text(f"[\n{lines}\n]\n")
