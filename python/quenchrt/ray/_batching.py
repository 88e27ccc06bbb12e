"""Joins requests along their first axis, and parts the results."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._engine import Engine
from .._native import Error

Arrays = Mapping[str, NDArray[Any]]


class Answer(NamedTuple):
    outputs: Arrays
    batched_with: int
    """How many other requests shared the run."""
    rows: int = 1
    """The request's. With batching off, each request counts as one."""
    run_rows: int = 1
    run_ns: int = 0
    is_first: bool = True
    """True of one request of each run."""


def check_batchable(engine: Engine) -> None:
    for port in engine.inputs + engine.outputs:
        if not port.shape or isinstance(port.shape[0], int):
            raise Error(
                f'requests cannot be batched, since "{port.name}" has no dynamic first axis. '
                "Leave out max_batch_size, or export the model with a batch axis"
            )


@dataclass(eq=False)
class _Request:
    feeds: Arrays
    rows: int
    kind: object
    """Equal for requests that differ only in their number of rows. None if it must run alone."""
    deadline: float
    answer: "asyncio.Future[Answer | Error]"


class Batcher:
    """Gives `run` the oldest request, with those that can join it.

    Serve's own batcher counts requests rather than rows, or else lets large ones be overtaken.
    """

    def __init__(
        self,
        run: Callable[[list[Arrays]], Awaitable[Sequence[Answer | Error]]],
        most_rows: int,
        runs_at_once: float = math.inf,
    ) -> None:
        self._run_group = run
        self._most_rows = most_rows
        self._runs_at_once = runs_at_once
        self._waiting: list[_Request] = []
        self._runs: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def answer(self, feeds: Arrays, wait: float) -> Answer:
        (result,) = await self.answer_each([feeds], wait)
        if isinstance(result, Error):
            raise result
        return result

    async def answer_each(self, requests: Sequence[Arrays], wait: float) -> list[Answer | Error]:
        """They wait for others for at most `wait` seconds."""
        answers = [self._add(feeds, time.monotonic() + wait) for feeds in requests]
        self._start_runs()
        return await asyncio.gather(*answers)

    def _add(self, feeds: Arrays, deadline: float) -> "asyncio.Future[Answer | Error]":
        rows = _rows(feeds) if self._most_rows else None
        kind = None if rows is None else {n: (x.dtype, x.shape[1:]) for n, x in feeds.items()}
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(feeds, rows or 0, kind, deadline, answer))
        return answer

    def _start_runs(self) -> None:
        if self._timer:
            self._timer.cancel()
        while len(self._runs) < self._runs_at_once:
            self._waiting = [request for request in self._waiting if not request.answer.done()]
            if not self._waiting:
                return
            group, is_full = self._oldest_group()
            delay = min(request.deadline for request in group) - time.monotonic()
            if delay > 0 and not is_full:
                self._timer = asyncio.get_running_loop().call_later(delay, self._start_runs)
                return
            for request in group:
                self._waiting.remove(request)
            # In one request's context, Serve would cancel the run if that client went away.
            run = Context().run(asyncio.create_task, self._run(group))
            self._runs.add(run)
            run.add_done_callback(self._end_run)

    def _end_run(self, run: "asyncio.Task[None]") -> None:
        self._runs.remove(run)
        self._start_runs()

    def _oldest_group(self) -> tuple[list[_Request], bool]:
        """Also gives whether waiting for more requests would be of no use."""
        oldest, *others = self._waiting
        if oldest.kind is None:
            return [oldest], True
        group, room = [oldest], self._most_rows - oldest.rows
        for request in others:
            if request.kind == oldest.kind:
                if request.rows > room:
                    return group, True
                group.append(request)
                room -= request.rows
        return group, room <= 0

    async def _run(self, group: list[_Request]) -> None:
        try:
            results = await self._run_group([request.feeds for request in group])
        except Exception as error:
            for request in group:
                if not request.answer.cancelled():
                    request.answer.set_exception(error)
        else:
            for request, result in zip(group, results, strict=True):
                if not request.answer.cancelled():
                    request.answer.set_result(result)


def _rows(feeds: Arrays) -> int | None:
    """None unless the feeds are arrays that agree on it."""
    if not isinstance(feeds, Mapping):
        return None
    counts = {len(x) if isinstance(x, np.ndarray) and x.ndim else None for x in feeds.values()}
    return counts.pop() if len(counts) == 1 else None


def run_group(engine: Engine, group: Sequence[Arrays], has_rows: bool) -> list[Answer | Error]:
    """Each request gets its own answer or its own error, whatever the others hold."""
    start = time.perf_counter_ns()
    if len(group) == 1:
        try:
            outputs = engine.run(group[0])
        except Error as error:
            return [error]
        count = (_rows(group[0]) if has_rows else None) or 1
        return [Answer(outputs, 0, count, count, time.perf_counter_ns() - start)]

    rows = [_rows(feeds) or 0 for feeds in group]
    try:
        outputs = engine.run({name: np.concatenate([f[name] for f in group]) for name in group[0]})
    except Error:
        outputs = {}
    # The fault may be one request's. Nor can rows be handed back if their number has changed.
    if not outputs or any(len(y) != sum(rows) for y in outputs.values()):
        return [run_group(engine, [feeds], has_rows)[0] for feeds in group]
    run = Answer({}, len(group) - 1, run_rows=sum(rows), run_ns=time.perf_counter_ns() - start)
    parts = {name: np.split(y, np.cumsum(rows[:-1])) for name, y in outputs.items()}
    return [
        run._replace(outputs={name: y[i] for name, y in parts.items()}, rows=own, is_first=i == 0)
        for i, own in enumerate(rows)
    ]
