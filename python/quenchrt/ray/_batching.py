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

_BUSY_WAIT = 0.02
"""The most seconds that a request waits beyond its own limit, while it could not run anyway."""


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


Run = Callable[[list[Arrays]], Awaitable[Sequence[Answer | Error]]]


class _Joined(dict[str, NDArray[Any]]):
    """The feeds of several requests, as those of one."""

    requests: int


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
    With `busy_at` runs under way, another would only queue, so one that is not full may yet grow.
    """

    def __init__(
        self, run: Run, most_rows: int, runs_at_once: float = math.inf, busy_at: float = math.inf
    ) -> None:
        self._run_group = run
        self._most_rows = most_rows
        self._runs_at_once = runs_at_once
        self._busy_at = busy_at
        self._waiting: list[_Request] = []
        self._runs: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._will_look = False

    async def answer(self, feeds: Arrays, wait: float) -> Answer:
        answer = self._add(feeds, time.monotonic() + wait)
        if not self._will_look:  # Once for all the requests that have come together.
            self._will_look = True
            asyncio.get_running_loop().call_soon(self._start_runs)
        if isinstance(result := await answer, Error):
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
        self._will_look = False
        if self._timer:
            self._timer.cancel()
        while len(self._runs) < self._runs_at_once:
            self._waiting = [request for request in self._waiting if not request.answer.done()]
            if not self._waiting:
                return
            group, is_full = self._oldest_group()
            delay = min(request.deadline for request in group) - time.monotonic()
            if len(self._runs) >= self._busy_at:
                delay += _BUSY_WAIT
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


def _requests(feeds: Arrays) -> int:
    return feeds.requests if isinstance(feeds, _Joined) else 1


def _join(group: Sequence[Arrays]) -> _Joined:
    joined = _Joined({name: np.concatenate([f[name] for f in group]) for name in group[0]})
    joined.requests = sum(map(_requests, group))
    return joined


def _part(whole: Answer | Error, group: Sequence[Arrays]) -> list[Answer | Error] | None:
    """None if each request must run alone: a fault may be one's own, and rows cannot be handed back
    if their number has changed."""
    if isinstance(whole, Error) or any(len(y) != whole.rows for y in whole.outputs.values()):
        return None
    answers: list[Answer | Error] = []
    end = 0
    for feeds in group:
        rows = len(next(iter(feeds.values())))
        end += rows
        outputs = {name: y[end - rows : end] for name, y in whole.outputs.items()}
        is_first = whole.is_first and not answers
        answers.append(
            Answer(outputs, whole.batched_with, rows, whole.run_rows, whole.run_ns, is_first)
        )
    return answers


def run_group(engine: Engine, group: Sequence[Arrays], has_rows: bool) -> list[Answer | Error]:
    """Each request gets its own answer or its own error, whatever the others hold."""

    def run(feeds: Arrays) -> Answer | Error:
        start = time.perf_counter_ns()
        try:
            outputs = engine.run(feeds)
        except Error as error:
            return error
        rows = (_rows(feeds) if has_rows else None) or 1
        return Answer(outputs, _requests(feeds) - 1, rows, rows, time.perf_counter_ns() - start)

    return (len(group) > 1 and _part(run(_join(group)), group)) or list(map(run, group))


async def send_group(send: Run, group: list[Arrays]) -> Sequence[Answer | Error]:
    """The same through another process, to which each array costs more than its bytes."""
    return (len(group) > 1 and _part((await send([_join(group)]))[0], group)) or await send(group)
