"""Gets a plan from the driver to Ray's workers."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray

from .._arguments import PathLike, to_path
from .._build import load
from .._engine import Engine
from .._native import Error

Plan = Engine | bytes | PathLike


@dataclass(frozen=True)
class Parcel:
    """Small enough to send to every worker."""

    source: "ray.ObjectRef[Any] | Path"
    ignore_code: bool | None
    """If None, the worker's QUENCH_TRUST_CODE decides."""

    def open(self) -> Engine:
        """In a worker: loads the plan on the GPU or the cores that Ray gave it."""
        assigned = ray.get_runtime_context().get_assigned_resources()
        os.environ.setdefault("QUENCH_THREADS", str(max(math.floor(assigned.get("CPU", 1)), 1)))
        plan = self.source if isinstance(self.source, Path) else ray.get(self.source).data
        return load(plan, "cuda" if assigned.get("GPU") else "cpu", ignore_code=self.ignore_code)


def pack(plan: Plan, ship: bool, ignore_code: bool | None) -> Parcel:
    if not ray.is_initialized():
        raise Error('Ray is not running. Call ray.init(), or ray.init("ADDRESS") for a cluster')
    if isinstance(plan, Engine):
        # An engine holds no code but what this process already runs.
        plan, ignore_code = plan.serialize(), bool(ignore_code)
    if not isinstance(plan, bytes):
        path = to_path(plan, "the plan").absolute()
        if not ship:
            return Parcel(path, ignore_code)
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise Error(f'cannot read "{path}": {error.strerror}') from error
    # As an array, it is read from a node's shared memory without a copy.
    return Parcel(ray.put(np.frombuffer(plan, np.uint8)), ignore_code)
