"""Results: a table on stdout, printed a row at a time, and the same rows as JSON."""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bench.worker import WorkerError

Row = dict[str, Any]
"""Measurements by name. `problems` lists what went wrong; a figure that it cost is absent."""


@contextmanager
def noting_failure(*rows: Row) -> Iterator[None]:
    """Turns a worker's failure into a problem of these rows."""
    try:
        yield
    except WorkerError as error:
        for row in rows:
            row["problems"].append(str(error))


def judge_error(row: Row) -> None:
    if row["error"] > row["error_limit"]:
        row["problems"].append(f"error {row['error']:.2e} exceeds {row['error_limit']:.2e}")


class Column(NamedTuple):
    key: str
    title: str
    format: str = ""
    width: int = 0


ERROR_COLUMNS = (
    Column("error", "error", ".1e"),
    Column("pytorch_fp16_error", "torch FP16", ".1e"),
)


class Report:
    def __init__(self, path: Path, context: Row) -> None:
        self._path = path
        self._document: Row = {**context, "results": []}
        self._columns: Sequence[Column] = ()
        self._lock = threading.Lock()

    @property
    def passed(self) -> bool:
        return not any(row["problems"] for row in self._document["results"])

    def start_table(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._print([column.title for column in columns])

    def add(self, row: Row) -> None:
        with self._lock:
            self._print(
                [format(row[c.key], c.format) if c.key in row else "-" for c in self._columns]
            )
            for problem in row["problems"]:
                print(f"    FAILED {problem}", flush=True)
            # JSON has no infinity.
            stored = {key: "inf" if value == math.inf else value for key, value in row.items()}
            self._document["results"].append(stored)
            self._save()

    def conclude(self, key: str, title: str, value: float) -> None:
        print(f"{title}: {value:.2f}", flush=True)
        self._document[key] = value
        self._save()

    def _print(self, cells: Sequence[str]) -> None:
        widths = [max(column.width, len(column.title), 7) for column in self._columns]
        rest = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        print(cells[0].ljust(widths[0]), *rest, sep="  ", flush=True)

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self._document, indent=1) + "\n")
