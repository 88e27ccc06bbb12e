"""The two ways to get an engine."""

from collections.abc import Mapping, Sequence

from . import _native
from ._arguments import (
    PathLike,
    Profile,
    Source,
    expect,
    to_count,
    to_path,
    to_profiles,
    to_source,
    to_state,
)
from ._engine import Engine
from ._models import ModelSource, opened
from ._samples import Samples, to_samples, to_tolerance


def build(
    model: ModelSource,
    precision: str = "tf32",
    shapes: Profile | Sequence[Profile] | None = None,
    device: str = "auto",
    tolerance: float | None = None,
    samples: Samples | None = None,
    *,
    state: Mapping[str, str] | None = None,
    calibration: str = "least-error",
    node_precisions: dict[str, str] | None = None,
    effort: int = 3,
    workspace_limit: int = 1 << 30,
    compact: bool = False,
    seed: int | None = None,
    dump: PathLike | None = None,
) -> Engine:
    """Compiles an ONNX model for this machine.

    Args:
        model: The path or the content of an ONNX file, an onnx.ModelProto, a
            torch.export.ExportedProgram or a torch.onnx.ONNXProgram.
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8". Inputs and outputs keep their
            types.
        shapes: For each dynamic input, (min, opt, max) shapes or one shape; or a list of such
            profiles. They guide tuning, and other shapes still run. A key may also be a pattern
            with `*`, or the name of an axis, with (min, opt, max) sizes or one size.
        device: "cpu", "cuda", "cuda:1", or "auto": QUENCH_DEVICE, else a GPU, else the CPU.
        tolerance: The largest relative L2 error of any output on the samples. The build raises as
            few nodes as it can to a higher precision to meet it, or else fails.
        samples: Typical feeds, or a folder of .npy or .npz files: for the tolerance, int8 and fp8.
        state: What `Engine.sequence` keeps between steps: for each such output, the input that it
            goes to. Both may be patterns, as in {"present.*": "past_key_values.*"}.
        calibration: How int8 finds its scales: "least-error", "entropy" or "min-max".
        node_precisions: A precision for single ONNX nodes, by name or by an output's name.
        effort: From 0, which takes the likeliest kernels untimed, to 5, which tries the most.
        workspace_limit: The most scratch memory, in bytes, that one step may use.
        compact: Rounds the weights of products and embeddings to half, as the plan stores them.
        seed: Makes the draws of random operators repeatable. A plan does not keep it.
        dump: A folder for the graph after each pass, the schedule and each kernel's source.
    """
    options = _options(device, seed, dump)
    options.precision = expect(precision, str, "precision")
    options.profiles = to_profiles(shapes)
    options.state = to_state(state)
    options.effort = to_count(effort, "effort", limit=6)
    options.workspace_limit = to_count(workspace_limit, "workspace_limit")
    options.compact = expect(compact, bool, "compact")
    options.tolerance = to_tolerance(tolerance)
    options.set_calibration(expect(calibration, str, "calibration"))
    for node, own in expect(node_precisions or {}, dict, "node_precisions").items():
        name = expect(node, str, "a node's name").encode()
        options.set_node_precision(name, expect(own, str, "a node's precision"), None)
    with opened(model) as read:
        options.samples = to_samples(samples, read)
        return Engine(_native.build_model(read, options))


def load(
    plan: Source,
    device: str = "auto",
    *,
    ignore_code: bool | None = None,
    seed: int | None = None,
    dump: PathLike | None = None,
) -> Engine:
    """Opens a plan, given its path or its content. The other arguments are as for `build`.

    A plan from another device or release opens too, and is tuned again. Its machine code is left
    unread, and its kernels come from the cache folder or are compiled. To trust that code, as you
    would a shared library, pass `ignore_code=False` or set QUENCH_TRUST_CODE to 1.
    """
    options = _options(device, seed, dump)
    if ignore_code is not None:
        options.ignore_code = bool(ignore_code)
    return Engine(_native.load(to_source(plan, "the plan"), options))


def _options(device: str, seed: int | None, dump: PathLike | None) -> _native.Options:
    options = _native.Options()
    options.device = str(device)  # A torch.device prints as its name.
    if seed is not None:
        options.seed = to_count(seed, "seed", limit=2**64)
    if dump is not None:
        options.dump_folder = to_path(dump, "dump")
    return options
