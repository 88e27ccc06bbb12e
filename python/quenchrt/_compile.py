"""The way in from PyTorch, which is imported only when it is taken."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._native import Error

if TYPE_CHECKING:
    from ._torch.module import CompiledModule


def compile(
    module: Callable[..., Any],
    example_inputs: Any = (),
    precision: str = "tf32",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> "CompiledModule":
    """Compiles a PyTorch module into one engine. The result is called as the module is.

    Args:
        module: A torch.nn.Module, or a function of tensors.
        example_inputs: A tuple of positional arguments, a mapping of keyword arguments, or one
            tensor. Arguments may be nested in tuples, lists and dicts.
        precision: As for `build`.
        kwargs: Keyword arguments that go with positional ones.
        dynamic_shapes: The axes whose sizes vary, as torch.export.export takes them.
        options: The other arguments of `build`. Inputs are named as the module's arguments, and an
            axis that has a range in `shapes` is dynamic. The device is that of the tensors.
    """
    require_exporter()
    from ._torch.module import CompiledModule

    if isinstance(example_inputs, Mapping):
        example_inputs, kwargs = (), {**example_inputs, **(kwargs or {})}
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    options["precision"] = precision
    return CompiledModule(module, args, dict(kwargs or {}), dynamic_shapes, options)


def require_exporter() -> None:
    for package in "torch", "onnxscript":
        if not importlib.util.find_spec(package):
            raise Error(f"PyTorch's exporter needs {package}. Run: pip install 'quenchrt[torch]'")
