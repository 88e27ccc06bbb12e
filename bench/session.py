"""What every command shares: starting workers, and filling the store in parallel."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from bench.cases import EngineSpec
from bench.engine import Engine
from bench.store import Store
from bench.worker import State, Worker, WorkerError
from bench.workload import Sizes

Result = TypeVar("Result")


class Session(ExitStack):
    """Leaving it ends every worker that it started."""

    def __init__(self, store: Store, jobs: int, timeout: float) -> None:
        super().__init__()
        self.store = store
        self.job_slots = threading.Semaphore(jobs)
        self._timeout = timeout
        self._start = time.monotonic()
        self._job_locks: dict[str, threading.Lock] = {}
        self._failures: dict[str, WorkerError] = {}

    def worker(self, name: str, state: State) -> Worker[State]:
        log = self.store.root / "logs" / f"{name}.log"
        return self.enter_context(Worker(state, log, self._timeout))

    def say(self, message: str) -> None:
        sys.stderr.write(f"[{time.monotonic() - self._start:5.1f} s] {message}\n")

    def start_engine(
        self, spec: EngineSpec, checked: Sequence[Sizes], cold: bool
    ) -> Worker[Engine]:
        """A worker that is ready to build the engine, and then to check it at these sizes."""
        engine = self.worker(f"quench-{spec.name}", Engine(self.store, spec))
        together(
            [
                partial(self.export, spec.workload),
                partial(self._make_references, spec.workload, checked),
                partial(engine.call, Engine.start, self.store.cache(spec.name), cold),
            ]
        )
        return engine

    def export(self, workload: str) -> None:
        name = f"export-{workload}"
        with self._alone(name):
            if not self.store.model_path(workload).exists():
                with self.job_slots, self.worker(name, self.store) as worker:
                    worker.call(Store.make_model, workload)
                self.say(f"{workload}: exported")

    def _make_references(self, workload: str, sweep: Sequence[Sizes]) -> None:
        name = f"reference-{workload}"
        with self._alone(name):
            missing = [at for at in sweep if not self.store.reference_path(workload, at).exists()]
            if missing:
                with self.job_slots, self.worker(name, self.store) as worker:
                    worker.call(Store.make_references, workload, missing)

    @contextmanager
    def _alone(self, job: str) -> Iterator[None]:
        """Lets one thread at a time do a job. After a failure, the others do not try it again."""
        with self._job_locks.setdefault(job, threading.Lock()):
            if job in self._failures:
                raise self._failures[job]
            try:
                yield
            except WorkerError as error:
                self._failures[job] = error
                raise


def together(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs each task on a thread of its own. They spend their time waiting for workers."""
    with ThreadPoolExecutor(max(len(tasks), 1)) as pool:
        return list(pool.map(lambda task: task(), tasks))
