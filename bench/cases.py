"""The cases that are timed, and the engines that serve them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from bench.models import MODERN, WORKLOADS
from bench.workload import Range, Sizes, Workload


@dataclass(frozen=True)
class Case:
    name: str
    workload: str
    sizes: Sizes = field(default_factory=dict)
    """Axes that are not at the workload's opt size."""

    def sizes_in(self, workload: Workload) -> Sizes:
        """A size for each axis. The small form of a workload has smaller ranges, which cap them."""
        return {
            axis: min(self.sizes.get(axis, span.opt), span.max)
            for axis, span in workload.ranges.items()
        }


def _along(axis: str, workload: str, *sizes: int) -> list[Case]:
    return [Case(f"{workload}-{size}", workload, {axis: size}) for size in sizes]


_TEN = [
    *_along("batch", "segmentation", 1, 10),
    *(Case(name, name) for name in ("decoder-full", "decoder-step")),
    *(Case(name, name) for name in ("stereo-features", "stereo-post")),
    *_along("batch", "reid", 1, 32),
    *_along("length", "estimator", 193, 1000),
]
_GENERAL = [
    *_along("batch", "bert", 1, 32),
    *_along("batch", "resnet50", 1, 32),
    *_along("batch", "vit", 1, 8),
    *_along("batch", "swin", 1, 32),
    *_along("batch", "convnext", 1, 32),
    *_along("batch", "mobilenet", 1, 32),
    *_along("batch", "whisper", 1, 8),
    *_along("batch", "raft", 1, 4),
]
_MODERN = [Case(name, name) for name in MODERN]
CASES = [
    *_TEN,
    *_along("batch", "reid-extras", 1, 32),
    *_MODERN,
    *_GENERAL,
    *_along("batch", "minilm", 1),
    *_along("batch", "deeplab", 1),
    *_along("batch", "lstm", 1),
]
_LARGE = {"segmentation-10", "reid-32", "estimator-1000"}
_CPU = [
    *(case for case in _TEN if case.name not in _LARGE),
    *(case for case in CASES if case.name in ("resnet50-1", "mobilenet-1", "minilm-1")),
    *(case for case in CASES if case.workload in ("deeplab", "lstm")),
]
SETS = {"ten": _TEN, "modern": _MODERN, "general": _GENERAL}
"""The groups that each have a mean of their own. No case is in two."""
GROUPS = {**SETS, "cpu": _CPU, "all": CASES}

_ONE_ENGINE = {"reid", "reid-extras"}
"""Workloads whose cases are profiles of one engine. Each other case has an engine to itself."""


def select(patterns: Iterable[str]) -> list[Case]:
    """The cases named by groups, workloads, or shell patterns over case names."""
    chosen: list[Case] = []
    for pattern in patterns:
        found = GROUPS.get(pattern) or [
            case for case in CASES if case.workload == pattern or fnmatchcase(case.name, pattern)
        ]
        if not found:
            known = ", ".join([*GROUPS, *(case.name for case in CASES)])
            raise ValueError(f"no case matches '{pattern}'. Choose from: {known}")
        chosen += found
    return [case for case in CASES if case in chosen]


def ratios_by_set(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """The ratio of each case that has one among these results, for each set that has any."""
    ratios = {row["case"]: row["ratio"] for row in rows if "ratio" in row}
    sets = {
        name: {case.name: ratios[case.name] for case in cases if case.name in ratios}
        for name, cases in SETS.items()
    }
    return {name: found for name, found in sets.items() if found}


@dataclass(frozen=True)
class EngineSpec:
    name: str
    workload: str
    precision: str
    profiles: Sequence[Mapping[str, Range]]


def engines_for(
    cases: Iterable[Case], small: bool, static: bool
) -> list[tuple[EngineSpec, list[Case]]]:
    """Each engine covers its workload's ranges and is tuned at its cases' sizes. If `static`, it
    covers those sizes alone, as `torch.compile` does."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        name = case.workload if case.workload in _ONE_ENGINE else case.name
        groups.setdefault(name, []).append(case)

    engines = []
    for name, members in groups.items():
        workload = WORKLOADS[members[0].workload](small)
        profiles = []
        for case in members:
            sizes = case.sizes_in(workload)
            # One profile is enough to cover the ranges.
            wide = case is members[-1] and not static
            profiles.append(
                {
                    axis: span._replace(opt=sizes[axis]) if wide else Range(*[sizes[axis]] * 3)
                    for axis, span in workload.ranges.items()
                }
            )
        engines.append(
            (EngineSpec(name, members[0].workload, workload.precision, profiles), members)
        )
    return engines
