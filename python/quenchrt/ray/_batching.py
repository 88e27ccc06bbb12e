"""Joins requests along their first axis, and parts the results."""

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
        results.update(zip(group, _run_group(engine, [requests[i] for i in group]), strict=True))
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


def _run_group(engine: Engine, group: Sequence[Arrays]) -> list[Answer | Error]:
    if len(group) == 1:
        try:
            return [Answer(engine.run(group[0]), 0)]
        except Error as error:
            return [error]

    ends = np.cumsum([_rows(feeds) or 0 for feeds in group])
    try:
        outputs = engine.run({name: np.concatenate([f[name] for f in group]) for name in group[0]})
    except Error:
        outputs = {}
    # The fault may be one request's. Nor can rows be handed back if their number has changed.
    if not outputs or any(len(y) != ends[-1] for y in outputs.values()):
        return [_run_group(engine, [feeds])[0] for feeds in group]
    parts = {name: np.split(y, ends[:-1]) for name, y in outputs.items()}
    return [
        Answer({name: rows[i] for name, rows in parts.items()}, len(group) - 1)
        for i in range(len(group))
    ]
