"""Judging an engine's results."""

import json
from dataclasses import dataclass
from typing import Literal

from . import _native
from ._arguments import expect
from ._engine import Engine
from ._samples import Samples, to_samples, to_tolerance


@dataclass(frozen=True)
class Fault:
    """The first ONNX node that is to blame, with the range of its values in the reference."""

    kind: Literal["overflow", "drift", "wrong"]
    node: str
    op_type: str
    tensor: str
    low: float
    high: float
    explanation: str
    remedy: str


@dataclass(frozen=True)
class CheckReport:
    """Each output's relative L2 error on its worst sample; and a fault, if one is too large.

    The warnings hold whatever the errors are, as for INT8 that was calibrated on generated inputs.
    """

    errors: dict[str, float]
    tolerance: float
    fault: Fault | None
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.fault is None


def check(
    engine: Engine, samples: Samples | None = None, tolerance: float | None = None
) -> CheckReport:
    """Runs the engine beside its model in unoptimised float32, and explains any mismatch.

    Args:
        engine: From `build` or `load`.
        samples: Feeds, or a folder of .npy or .npz files. By default inputs are generated.
        tolerance: By default the engine's own, or else what its precision should achieve.
    """
    native = expect(engine, Engine, "engine")._native
    options = _native.Options()
    options.tolerance = to_tolerance(tolerance)
    options.samples = to_samples(samples, _native.model_of(native))
    report = json.loads(_native.check(native, options))
    errors = {
        output["name"]: float("inf") if output["error"] is None else output["error"]
        for output in report["outputs"]
    }
    fault = report["fault"] and Fault(**report["fault"])
    return CheckReport(errors, report["tolerance"], fault, tuple(report["warnings"]))
