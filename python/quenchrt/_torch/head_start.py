"""Starts a graph's engine before Dynamo checks its guards, so that the GPU works meanwhile.

The guards, and fetching each weight as an argument, take longer than all else on the host. So the
graph gets one more guard, which comes first and always passes. It guesses the graph's inputs from
the frame's variables, and launches the engine on them. That changes no tensor of the caller's, and
the result is used only if Dynamo then calls the graph with those very inputs.
"""

import threading
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import install_guard
from torch._guards import ChainedSource, CompileContext, Guard, Source, TracingContext
from torch.fx import Node

from .function import CompiledFunction
from .problems import log
from .variant import Launch

_Path = list[tuple[Callable[[Any, Any], Any], Any]]
"""Steps from the frame's locals and globals to a value. None of them runs the user's code."""


class _Guess(NamedTuple):
    owner: "HeadStart"
    function: CompiledFunction
    inputs: list[Any]
    launch: Launch


class _Pending(threading.local):
    guess: _Guess | None = None
    interruption: BaseException | None = None
    """Such as Ctrl-C, which Dynamo would take for a guard that has failed."""


_pending = _Pending()


class HeadStart:
    def __init__(self, inputs: Sequence[Node], weights: Sequence[Node]) -> None:
        """Takes a graph's placeholders, while Dynamo compiles it."""
        # Modules that are alike share the graph. Their first weights tell them apart.
        self._functions: dict[int, CompiledFunction] = {}
        self._grad_mode = torch.is_grad_enabled()
        paths = [
            _path_to(getattr(node, "_dynamo_source", None)) for node in (*weights[:1], *inputs)
        ]
        self._paths = [path for path in paths if path is not None]
        self._has_weights = bool(weights)
        self._is_on = None not in paths and TracingContext.try_get() is not None
        if self._is_on:
            install_guard(Guard(sources.GlobalStateSource(), self._add_guard))

    def claim(
        self, function: CompiledFunction, inputs: Sequence[Any], weights: Sequence[torch.Tensor]
    ) -> Launch | None:
        """Gives the launch that has been made for this call, if there is one."""
        guess, _pending.guess = _pending.guess, None
        if (interruption := _pending.interruption) is not None:
            _pending.interruption = None
            raise interruption
        if guess is None or guess.function is not function:
            self._functions[id(weights[0] if weights else None)] = function
        elif all(map(is_, guess.inputs, inputs)):
            return guess.launch
        if guess is not None:
            has_new_weights = guess.owner is self and guess.function is not function
            guess.owner._discard(guess, may_recur=not has_new_weights)
        return None

    def forget(self) -> None:
        self._functions.clear()

    def _add_guard(self, builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            ["start((L, G))"], ["Quench's head start"], {"start": self._start}, is_epilogue=False
        )

    def _start(self, scopes: tuple[dict[str, Any], dict[str, Any]]) -> bool:
        try:
            if (unclaimed := _pending.guess) is not None:
                _pending.guess = None
                unclaimed.owner._discard(unclaimed, may_recur=True)
            if not self._is_on or torch.is_grad_enabled() != self._grad_mode:
                return True
            if CompileContext.try_get() is not None:  # Dynamo only asks why it must recompile.
                return True
            inputs = []
            for path in self._paths:
                value: Any = scopes
                for step, key in path:
                    value = step(value, key)
                inputs.append(value)
            function = self._functions.get(id(inputs.pop(0) if self._has_weights else None))
            if function is not None and (launch := function.launch_early(inputs)) is not None:
                _pending.guess = _Guess(self, function, inputs, launch)
        except Exception:
            pass  # Nothing has checked this frame yet. A real call would raise it again.
        except BaseException as interruption:
            _pending.interruption = interruption
        return True

    def _discard(self, guess: _Guess, may_recur: bool) -> None:
        if may_recur and self._is_on:
            self._is_on = False
            log.info("Quench now waits for Dynamo's guards, as it has run an engine in vain")
        _, _, failure = guess.launch
        if failure:  # It may tell of an earlier run's bad index.
            log.error("%s", failure)


def _path_to(source: Source | None) -> _Path | None:
    if type(source) is sources.LocalSource:
        return [(tuple.__getitem__, 0), (dict.get, source.local_name)]
    if type(source) is sources.GlobalSource:
        return [(tuple.__getitem__, 1), (dict.get, source.global_name)]
    if not isinstance(source, ChainedSource) or (path := _path_to(source.base)) is None:
        return None
    if isinstance(source, sources.NNModuleSource):
        return path
    if isinstance(source, sources.AttrSource):
        return [*path, (object.__getattribute__, "__dict__"), (dict.get, source.member)]
    if isinstance(source, sources.DictGetItemSource | sources.DictSubclassGetItemSource):
        if isinstance(source.index, sources.ConstDictKeySource):
            return [*path, (_nth_value, source.index.index)]
        return [*path, (dict.get, source.index)]
    if type(source) is sources.GetItemSource:
        return [*path, (_item, source.index)]
    return None


def _nth_value(table: dict[Any, Any], position: int) -> Any:
    return list(dict.values(table))[position]


def _item(values: Any, position: int) -> Any:
    return (list if isinstance(values, list) else tuple).__getitem__(values, position)
