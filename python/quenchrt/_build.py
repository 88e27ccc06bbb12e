"""The two ways to get an engine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native
from ._arguments import PathLike, Profile, Source, expect, to_count, to_path, to_profiles, to_source
from ._engine import Engine
from ._native import Error


def build(
    model: Source,
    precision: str = "tf32",
    shapes: Profile | Sequence[Profile] | None = None,
    device: str = "auto",
    tolerance: float | None = None,
    samples: Iterable[Mapping[str, Any]] | None = None,
    *,
    effort: int = 3,
    workspace_limit: int = 1 << 30,
    dump: PathLike | None = None,
) -> Engine:
    """Compiles an ONNX model for this machine.

    Args:
        model: The path or the content of an ONNX file.
        precision: "fp32", "tf32", "fp16" or "bf16". Inputs and outputs keep the model's types.
        shapes: For each dynamic input, (min, opt, max) shapes or one shape; or a list of such
            profiles. They guide tuning, and other shapes still run.
        device: "cpu", "cuda", "cuda:1", or "auto": QUENCH_DEVICE, else a GPU, else the CPU.
        tolerance: Not supported in this release.
        samples: Not supported in this release.
        effort: From 0, which takes the likeliest kernels untimed, to 5, which tries the most.
        workspace_limit: The most scratch memory, in bytes, that one step may use.
        dump: A folder for the graph after each pass, the schedule and each kernel's source.
    """
    for name, value in ("tolerance", tolerance), ("samples", samples):
        if value is not None:
            raise Error(f"{name} is not supported in this release. Choose a precision instead")
    options = _options(device, dump)
    options.precision = expect(precision, str, "precision")
    options.profiles = to_profiles(shapes)
    options.effort = to_count(effort, "effort", limit=6)
    options.workspace_limit = to_count(workspace_limit, "workspace_limit")
    return Engine(_native.build(to_source(model, "the model"), options))


def load(plan: Source, device: str = "auto", *, dump: PathLike | None = None) -> Engine:
    """Opens a plan, given its path or its content. The other arguments are as for `build`.

    A plan from another device or release opens too, and is tuned again.
    """
    return Engine(_native.load(to_source(plan, "the plan"), _options(device, dump)))


def _options(device: str, dump: PathLike | None) -> _native.Options:
    options = _native.Options()
    options.device = str(device)  # A torch.device prints as its name.
    if dump is not None:
        options.dump_folder = to_path(dump, "dump")
    return options
