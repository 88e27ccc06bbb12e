"""Counts a model's requests, for Triton's statistics and for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ._batching import Answer

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, float("inf"))
_COMPUTE = ("compute_input", "compute_infer", "compute_output")
_PHASES = ("success", "fail", "queue", *_COMPUTE, "cache_hit", "cache_miss")

_Key = str | tuple[int, str]
"""A phase of requests, or a batch size and a phase of the runs of that size."""


@dataclass
class Statistics:
    """Of one model. Those of several processes add up."""

    counts: Counter[_Key] = field(default_factory=Counter)
    nanoseconds: Counter[_Key] = field(default_factory=Counter)
    answered_within: Counter[float] = field(default_factory=Counter)
    rows: int = 0
    runs: int = 0
    in_flight: int = 0
    last_request_ms: int = 0

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.counts + other.counts,
            self.nanoseconds + other.nanoseconds,
            self.answered_within + other.answered_within,
            self.rows + other.rows,
            self.runs + other.runs,
            self.in_flight + other.in_flight,
            max(self.last_request_ms, other.last_request_ms),
        )

    @contextmanager
    def request(self) -> Iterator[None]:
        """Counts a failure if the block raises, and else a success."""
        self.last_request_ms = time.time_ns() // 10**6
        self.in_flight += 1
        start, outcome = time.perf_counter_ns(), "fail"
        try:
            yield
            outcome = "success"
        finally:
            self.in_flight -= 1
            took = time.perf_counter_ns() - start
            self._add(outcome, took)
            if outcome == "success":
                self.answered_within.update(bound for bound in _BUCKETS if took <= bound * 1e9)

    def add_answer(self, answer: Answer, decoding: int, calling: int, encoding: int) -> None:
        """Takes the nanoseconds of a request's three parts. The call includes the run."""
        self.rows += answer.rows
        self.runs += answer.is_first
        self._add("queue", max(calling - answer.run_ns, 0))
        for phase, took in zip(_COMPUTE, (decoding, answer.run_ns, encoding), strict=True):
            self._add(phase, took)
            if answer.is_first or phase != "compute_infer":
                self._add((answer.run_rows, phase), took, answer.is_first)

    def for_triton(self, model: str) -> dict[str, Any]:
        """An entry of "model_stats"."""
        sizes = sorted({key[0] for key in self.counts if isinstance(key, tuple)})
        return {
            "name": model,
            "version": "1",
            "last_inference": self.last_request_ms,
            "inference_count": self.rows,
            "execution_count": self.runs,
            "inference_stats": {phase: self._duration(phase) for phase in _PHASES},
            "batch_stats": [
                {"batch_size": size, **{phase: self._duration((size, phase)) for phase in _COMPUTE}}
                for size in sizes
            ],
        }

    def _add(self, key: _Key, nanoseconds: int, count: int = 1) -> None:
        self.counts[key] += count
        self.nanoseconds[key] += nanoseconds

    def _duration(self, key: _Key) -> dict[str, int]:
        return {"count": self.counts[key], "ns": self.nanoseconds[key]}


def prometheus_text(models: Mapping[str, Statistics]) -> str:
    """By hand, since prometheus_client would add "_total" to the names that Triton's dashboards
    ask for. A model's name needs no escaping."""
    families: dict[str, list[str]] = {}
    for model, statistics in models.items():
        labels = f'model="{model}",version="1"'
        for name, kind, meaning, samples in _metrics(statistics):
            heading = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
            families.setdefault(name, heading).extend(
                f"{name}{suffix}{{{labels}{more}}} {value}" for suffix, more, value in samples
            )
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _metrics(of: Statistics) -> Iterator[tuple[str, str, str, list[tuple[str, str, float]]]]:
    """The name, type and help of each, and its samples' suffixes, further labels and values."""
    for name, meaning, count in [
        ("request_success", "Requests answered", of.counts["success"]),
        ("request_failure", "Requests that failed", of.counts["fail"]),
        ("count", "Rows of the answered requests", of.rows),
        ("exec_count", "Runs of the engine", of.runs),
    ]:
        yield f"nv_inference_{name}", "counter", meaning, [("", "", count)]
    for name, meaning, phase in [
        ("request", "in all", "success"),
        ("queue", "on their way to a run and back", "queue"),
        ("compute_input", "being decoded", "compute_input"),
        ("compute_infer", "in a run", "compute_infer"),
        ("compute_output", "being encoded", "compute_output"),
    ]:
        yield (
            f"nv_inference_{name}_duration_us",
            "counter",
            f"Microseconds that answered requests spent {meaning}",
            [("", "", of.nanoseconds[phase] // 1000)],
        )
    yield (
        "quench_requests_in_flight",
        "gauge",
        "Requests not yet answered",
        [("", "", of.in_flight)],
    )

    histogram: list[tuple[str, str, float]] = [
        ("_bucket", f',le="{bound}"'.replace("inf", "+Inf"), of.answered_within[bound])
        for bound in _BUCKETS
    ]
    histogram += [
        ("_sum", "", of.nanoseconds["success"] / 1e9),
        ("_count", "", of.counts["success"]),
    ]
    yield "quench_request_duration_seconds", "histogram", "Time to answer a request", histogram
