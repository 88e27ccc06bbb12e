"""torch.compile(backend="quench"). PyTorch finds `backend` through an entry point."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .._build import build
from .._compile import require_exporter
from .._native import Error, Snapshot
from .arguments import picker
from .function import CompiledFunction
from .fused_layers import unfuse
from .graphs import Boundary, example_of, mark_inputs
from .head_start import HeadStart
from .partition import find_unsupported, name_of, split_around
from .problems import Unsupported, log

# The other arguments of `build` name inputs or nodes, and Dynamo chooses those names.
_OPTIONS = ("precision", "effort", "workspace_limit", "seed", "dump")
_SIGNATURE = inspect.signature(lambda *input: None)


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Engines are built by the first call, since torch.export cannot run inside Dynamo."""
    require_exporter()
    options = dict(options or {})
    if mode and mode.startswith("max-autotune"):
        options["effort"] = 5
    _check(options)
    if _needs_gradients(graph, example_inputs):
        log.warning(
            "Quench leaves a graph to PyTorch, as it needs gradients. "
            "For inference, call it under torch.no_grad()"
        )
        return graph.forward
    mark_inputs(graph, example_inputs)
    unfuse(graph)
    return Part(graph, options, is_whole=True)


class Part:
    """A graph that runs on an engine if it can, and otherwise around what it cannot."""

    def __init__(self, graph: GraphModule, options: Mapping[str, Any], is_whole: bool) -> None:
        self._graph = graph
        self._options = options
        self._is_whole = is_whole
        self._boundary = boundary = Boundary(graph)
        self._weights_of = picker(boundary.weights)
        self._inputs_of = picker(boundary.inputs)
        # Dynamo runs one graph for all modules that are alike, each with its own weights.
        self._functions: dict[tuple[int, ...], tuple[Snapshot, CompiledFunction]] = {}
        self._latest: tuple[Snapshot, CompiledFunction] | None = None
        self._fallback: Callable[..., Any] | None = graph.forward if boundary.is_empty else None
        self._head_start = None
        if is_whole and not boundary.is_empty:
            nodes = graph.graph.find_nodes(op="placeholder")
            self._head_start = HeadStart(self._inputs_of(nodes), self._weights_of(nodes))

    def __call__(self, *args: Any) -> Any:
        if self._fallback is None:
            weights = self._weights_of(args)
            function = self._function_for(weights)
            inputs = list(self._inputs_of(args))
            for i in self._boundary.floats:
                inputs[i] = inputs[i].item()
            head_start = self._head_start
            launch = head_start.claim(function, inputs, weights) if head_start else None
            try:
                result = function(inputs, {}, weights, launch)
            except Unsupported as error:
                self._fallback = self._work_around(error)
            else:
                epilogue = self._boundary.epilogue
                return result if epilogue is None else epilogue(args, result)
        return self._fallback(*args)

    def _function_for(self, weights: Sequence[torch.Tensor]) -> CompiledFunction:
        entry = self._latest
        if entry is None or not entry[0].matches(weights):  # Far quicker than making the key.
            key = tuple(map(id, weights))
            entry = self._latest = self._functions.get(key) or self._add_function(key, weights)
        return entry[1]

    def _add_function(
        self, key: tuple[int, ...], weights: Sequence[torch.Tensor]
    ) -> tuple[Snapshot, CompiledFunction]:
        dynamic = {f"input.{i}": axes for i, axes in enumerate(self._boundary.dynamic_axes)}
        function = CompiledFunction(self._boundary.core.forward, _SIGNATURE, self._options, dynamic)
        for weight in weights:
            weakref.finalize(weight, self._forget, key)
        return self._functions.setdefault(key, (Snapshot(weights, 0, ()), function))

    def _forget(self, key: tuple[int, ...]) -> None:
        self._functions.pop(key, None)
        self._latest = None
        if self._head_start:
            self._head_start.forget()

    def _work_around(self, error: Unsupported) -> Callable[..., Any]:
        for key in list(self._functions):
            self._forget(key)
        unsupported = find_unsupported(self._graph) if self._is_whole else {}
        for node, reason in {name_of(n): reason for n, reason in unsupported.items()}.items():
            log.warning("Quench leaves %s to PyTorch, as %s", node, reason)
        if unsupported:
            return split_around(self._graph, unsupported, lambda g: Part(g, self._options, False))
        calls = (node for node in self._graph.graph.nodes if node.op.startswith("call"))
        names = ", ".join(dict.fromkeys(map(name_of, calls)))
        log.warning("Quench leaves a graph of %s to PyTorch, as %s", names, error)
        return self._graph.forward


def _check(options: Mapping[str, Any]) -> None:
    """Later on, a bad option would pass for a graph that cannot be built."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise Error(
            f'the backend has no option "{unknown[0]}", only {", ".join(_OPTIONS)}. '
            "quenchrt.compile takes all the arguments of quenchrt.build"
        )
    if (name := str(options.get("precision")).lower()) in ("int8", "fp8"):
        raise Error(
            f"{name} needs samples. Use quenchrt.compile(module, inputs, '{name}', samples=...)"
        )
    build(_smallest_model(), device="cpu", **{k: v for k, v in options.items() if k != "dump"})


@cache
def _smallest_model() -> onnx.ModelProto:
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    )


def _needs_gradients(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
        return True
    computed = (n for n in graph.graph.output_node().all_input_nodes if n.op != "placeholder")
    values = tree_leaves([example_of(node) for node in computed])
    return any(getattr(value, "grad_fn", None) is not None for value in values)
