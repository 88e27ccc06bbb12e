"""Joins requests along their first axis, and parts the results."""

import time
from collections.abc import Iterator, Mapping, Sequence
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


def run_batch(engine: Engine, requests: Sequence[Arrays], most_rows: int) -> list[Answer | Error]:
    """Each request gets its own answer or its own error, whatever the others hold."""
    results: dict[int, Answer | Error] = {}
    for group in _groups(requests, most_rows):
        answers = _run_group(engine, [requests[i] for i in group], most_rows > 0)
        results.update(zip(group, answers, strict=True))
    return [results[i] for i in range(len(requests))]


def _rows(feeds: Arrays) -> int | None:
    """None unless the feeds are arrays that agree on it."""
    if not isinstance(feeds, Mapping):
        return None
    counts = {len(x) if isinstance(x, np.ndarray) and x.ndim else None for x in feeds.values()}
    return counts.pop() if len(counts) == 1 else None


def _groups(requests: Sequence[Arrays], most_rows: int) -> Iterator[list[int]]:
    """Positions of requests that differ only in their number of rows."""
    filling: dict[object, tuple[list[int], int]] = {}
    for position, feeds in enumerate(requests):
        rows = _rows(feeds)
        if rows is None:
            yield [position]
            continue
        kind = frozenset((name, x.dtype, x.shape[1:]) for name, x in feeds.items())
        group, filled = filling.get(kind, ([], 0))
        if group and filled + rows > most_rows:
            yield group
            group, filled = [], 0
        filling[kind] = [*group, position], filled + rows
    yield from (group for group, _ in filling.values())


def _run_group(engine: Engine, group: Sequence[Arrays], has_rows: bool) -> list[Answer | Error]:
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
        return [_run_group(engine, [feeds], has_rows)[0] for feeds in group]
    run = Answer({}, len(group) - 1, run_rows=sum(rows), run_ns=time.perf_counter_ns() - start)
    parts = {name: np.split(y, np.cumsum(rows[:-1])) for name, y in outputs.items()}
    return [
        run._replace(outputs={name: y[i] for name, y in parts.items()}, rows=own, is_first=i == 0)
        for i, own in enumerate(rows)
    ]
