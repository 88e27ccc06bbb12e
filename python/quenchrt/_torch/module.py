"""What quenchrt.compile gives."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from .._arguments import to_ranges
from .._build import build
from .._engine import Engine
from .._native import Error
from .arguments import Call, flatten, unflatten
from .function import CompiledFunction

Ranges = dict[str, list[list[int]]]


class CompiledModule(torch.nn.Module):
    """Takes its module's place. Attributes that it lacks, such as `config`, are the module's."""

    def __init__(
        self,
        module: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        if not callable(module):
            raise Error(f"the module must be callable, not {type(module).__name__}")
        self.module = module
        self.training = getattr(module, "training", False)
        signature = _signature_of(module)
        try:
            inspect.signature(build).bind(None, **options)
            call = Call.bind(signature, args, kwargs)
        except TypeError as error:
            raise Error(f"cannot compile with these arguments: {error}") from None

        dims = dict(_dims(dynamic_shapes, signature, call))
        profiles = _checked(to_ranges(options.get("shapes")), call) or _profiles_of(dims, call)
        dynamic = defaultdict(set, {name: set(axes) for name, axes in dims.items()})
        for name in call.positions:
            shapes = [shape for profile in profiles for shape in profile.get(name, ())]
            dynamic[name] |= {i for i, s in enumerate(zip(*shapes, strict=True)) if len({*s}) > 1}
        self._options = {**options, "shapes": profiles}
        if isinstance(samples := options.get("samples"), Iterator):  # Each build reads them.
            self._options["samples"] = list(map(copy.deepcopy, samples))
        self._dynamic = dict(dynamic)
        self._function = CompiledFunction(module, signature, self._options, dynamic)

        # PyTorch traces a size of 1 as a constant, so the ends may need engines of their own.
        for profile in profiles:
            for end in 2, 1, 0:
                self._function.prepare(*_resized(call, {n: s[end] for n, s in profile.items()}))
        self._function.prepare(args, kwargs)

    @property
    def engine(self) -> Engine:
        """The engine of the last call, or of the example inputs."""
        if self._function.engine is None:
            raise Error("a copy of a compiled module has no engine until it is called")
        return self._function.engine

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self._wants_gradients(args, kwargs):
            reason = "it needs gradients. For inference, call it under torch.no_grad()"
            return self._function.run_in_pytorch(reason, args, kwargs)
        return self._function(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        signature = _signature_of(self.module)
        self._function = CompiledFunction(self.module, signature, self._options, self._dynamic)

    def _wants_gradients(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Parameters require them by default, so in eval mode only a backward pass shows it."""
        if any(getattr(leaf, "requires_grad", False) for leaf in flatten(args, kwargs)[0]):
            return True
        is_training = getattr(self.module, "training", False)
        return is_training and any(parameter.requires_grad for parameter in self.parameters())


def _signature_of(module: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(module.forward if isinstance(module, torch.nn.Module) else module)
    except ValueError:  # As for torch.relu.
        return inspect.signature(lambda *args, **kwargs: None)


def _dims(
    dynamic_shapes: Any, signature: inspect.Signature, call: Call
) -> Iterator[tuple[str, dict[int, Any]]]:
    """Each input's dynamic axes, with their Dims."""
    if isinstance(dynamic_shapes, tuple | list):
        args, kwargs = unflatten(call.leaves, call.layout)
        names = [*signature.bind_partial(*args).arguments, *kwargs]
        if len(names) != len(dynamic_shapes):
            raise Error(f"dynamic_shapes must have an entry for each of the arguments {names}")
        dynamic_shapes = dict(zip(names, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping | None):
        raise Error("dynamic_shapes must be a dict or a tuple, as for torch.export.export")
    pending = list((dynamic_shapes or {}).items())
    while pending:
        name, entry = pending.pop()
        if entry is None:
            continue
        is_nested = isinstance(entry, Mapping | tuple | list)
        items = list(
            entry.items()
            if isinstance(entry, Mapping)
            else enumerate(entry if is_nested else [entry])
        )
        if name in call.positions:
            rank = len(call.sizes()[name])
            if not all(isinstance(axis, int) and -rank <= axis < rank for axis, _ in items):
                raise Error(f'dynamic_shapes names an axis that "{name}" does not have')
            yield name, {axis % rank: dim for axis, dim in items if _is_dynamic(dim)}
        elif is_nested and any(known.startswith(f"{name}.") for known in call.positions):
            pending += [(f"{name}.{key}", inner) for key, inner in items]
        else:
            raise _no_such_input("dynamic_shapes", name, call)


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or dim is Dim.STATIC)


def _profiles_of(dims: dict[str, dict[int, Any]], call: Call) -> list[Ranges]:
    """The profile that the Dims give, if each has a `max`."""
    profile: Ranges = {}
    for name, axes in dims.items():
        if not axes or not torch.is_tensor(call.leaf(name)):
            continue
        least, usual, most = (list(call.leaf(name).shape) for _ in range(3))
        for axis, dim in axes.items():
            if not isinstance(getattr(dim, "max", None), int):
                return []
            least[axis] = min(max(dim.min or 1, 1), usual[axis])
            most[axis] = max(dim.max, usual[axis])
        profile[name] = [least, usual, most]
    return [profile] if profile else []


def _checked(profiles: list[Ranges], call: Call) -> list[Ranges]:
    for profile in profiles:
        for name, shapes in profile.items():
            if name not in call.positions or not torch.is_tensor(call.leaf(name)):
                raise _no_such_input("shapes", name, call)
            if any(len(shape) != call.leaf(name).ndim for shape in shapes):
                raise Error(f'each shape of "{name}" must have {call.leaf(name).ndim} axes')
    return profiles


def _no_such_input(argument: str, name: str, call: Call) -> Error:
    return Error(f'{argument} names "{name}", but the inputs are {", ".join(call.positions)}')


def _resized(call: Call, shapes: dict[str, list[int]]) -> tuple[list[Any], dict[str, Any]]:
    leaves = list(call.leaves)
    for name, shape in shapes.items():
        leaves[call.positions[name]] = call.leaf(name).new_empty(shape)
    return unflatten(leaves, call.layout)
