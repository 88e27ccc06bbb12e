"""A call's arguments as a flat list of leaves: tensors, and constants such as numbers."""

import enum
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .problems import Unsupported

Layout = tuple[tuple[str, ...], tuple[pytree.TreeSpec | None, ...]]
"""The keywords, and how each argument is nested."""

_CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype, torch.device, torch.Size)
_PLAIN = (torch.Tensor, torch.SymInt, *_CONSTANTS)


def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Layout]:
    leaves: list[Any] = []
    specs: list[pytree.TreeSpec | None] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, _PLAIN):  # Far quicker than pytree.
            leaves.append(value)
            specs.append(None)
        else:
            inner, spec = pytree.tree_flatten(value)
            leaves += inner
            specs.append(spec)
    return leaves, (tuple(kwargs), tuple(specs))


def unflatten(leaves: Sequence[Any], layout: Layout) -> tuple[list[Any], dict[str, Any]]:
    keywords, specs = layout
    values = [
        leaves[span.start] if spec is None else spec.unflatten(leaves[span.start : span.stop])
        for spec, span in zip(specs, _spans(specs), strict=True)
    ]
    positional = len(values) - len(keywords)
    return values[:positional], dict(zip(keywords, values[positional:], strict=True))


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """The quickest way to take the values at those positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda values: [values[i] for i in positions]


def describe(leaf: Any) -> tuple[Any, ...]:
    """All that a trace may depend on."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    if not isinstance(leaf, _CONSTANTS):
        raise Unsupported(
            f"an argument holds a {type(leaf).__name__}. Give tensors, numbers and strings, in "
            'tuples, lists and dicts, or use torch.compile(backend="quench")'
        )
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf  # For NaN and -0.0.


def sizes_of(leaf: Any) -> tuple[int, ...]:
    """What may vary from one run of an engine to the next: a tensor's sizes, or an integer."""
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape)
    return (leaf,) if type(leaf) is int else ()


@dataclass(frozen=True)
class Call:
    leaves: list[Any]
    layout: Layout
    positions: dict[str, int]
    """Of each leaf, by a name such as "x" or "batch.image", in the order of the parameters."""
    kind: Hashable
    """Equal for calls that differ only in sizes, and in what they pass by keyword."""

    @staticmethod
    def bind(
        signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Call":
        leaves, layout = flatten(args, kwargs)
        values, specs = [*args, *kwargs.values()], layout[1]
        spans = list(_spans(specs))
        positions: dict[str, int] = {}
        kind: list[Hashable] = []
        for parameter, index in _parameters(signature, len(args), list(kwargs)):
            kind.append((parameter, specs[index]))
            paths = _paths(values[index]) if specs[index] is not None else [""]
            for path, position in zip(paths, spans[index], strict=True):
                name = parameter + path
                while name in positions:
                    name += "_"
                positions[name] = position
                kind.append(_without_sizes(leaves[position]))
        return Call(leaves, layout, positions, tuple(kind))

    def leaf(self, name: str) -> Any:
        return self.leaves[self.positions[name]]

    def sizes(self) -> dict[str, tuple[int, ...]]:
        return {name: sizes_of(self.leaf(name)) for name in self.positions}


def _without_sizes(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.ndim, leaf.dtype, leaf.device
    return int if type(leaf) is int else describe(leaf)


def _spans(specs: Sequence[pytree.TreeSpec | None]) -> Iterator[range]:
    start = 0
    for spec in specs:
        count = 1 if spec is None else spec.num_leaves
        yield range(start, start + count)
        start += count


def _parameters(
    signature: inspect.Signature, positional: int, keywords: list[str]
) -> Iterator[tuple[str, int]]:
    """Each argument's name, and its index among the positional ones and then the keywords."""
    indices = {keyword: positional + i for i, keyword in enumerate(keywords)}
    for name, bound in signature.bind(*range(positional), **indices).arguments.items():
        if isinstance(bound, tuple):
            yield from ((f"{name}.{i}", index) for i, index in enumerate(bound))
        elif isinstance(bound, dict):
            yield from sorted(bound.items())
        else:
            yield name, bound


def _paths(value: Any) -> list[str]:
    """PyTorch spells a step of a path as [0], ['key'] or .field."""
    return [
        "".join("." + str(step).strip(".[']") for step in path)
        for path, _ in pytree.tree_flatten_with_path(value)[0]
    ]
