"""Finds the nodes of a Dynamo graph that no engine can run, and splits the graph around them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves, tree_map

from .function import CompiledFunction
from .graphs import example_of, hint_of
from .problems import Unsupported


def name_of(node: Node) -> str:
    return (
        node.target if isinstance(node.target, str) else getattr(node.target, "__name__", node.name)
    )


def find_unsupported(graph: GraphModule) -> dict[Node, str]:
    """Gives each with its reason. One node stands for all that are like it, and they are tried in
    ever smaller groups, since each try is an export."""
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.graph.nodes:
        if node.op.startswith("call") and any(map(torch.is_tensor, tree_leaves(example_of(node)))):
            alike[node.target, str(map_arg((node.args, node.kwargs), _type_of))].append(node)

    unsupported: dict[Node, str] = {}
    pending = [list(alike.values())] if alike else []
    while pending:
        groups = pending.pop()
        try:
            _try(graph, [group[0] for group in groups])
        except Unsupported as error:
            if len(groups) == 1:
                unsupported.update(dict.fromkeys(groups[0], str(error)))
            else:
                pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return unsupported


def split_around(
    graph: GraphModule,
    unsupported: Collection[Node],
    compile_part: Callable[[GraphModule], Callable[..., Any]],
) -> Callable[..., Any]:
    """The nodes keep their order, since some of them change tensors in place."""
    parts: dict[Node, int] = {}
    part = 0  # The odd ones stay in PyTorch.
    for node in graph.graph.nodes:
        if node.op.startswith("call") and (node in unsupported) != (part % 2 == 1):
            part += 1
        parts[node] = part
    split = split_module(graph, graph, parts.__getitem__, keep_original_order=True)
    for name, child in split.named_children():
        if name in {f"submod_{even}" for even in range(0, part + 1, 2)}:
            setattr(split, name, _Callable(compile_part(child)))
    forward: Callable[..., Any] = split.forward
    return forward


class _Callable(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _type_of(node: Node) -> Any:
    return tree_map(
        lambda v: (v.dtype, v.ndim) if torch.is_tensor(v) else type(v), example_of(node)
    )


def _try(graph: GraphModule, nodes: Sequence[Node]) -> None:
    """Builds an engine that runs these nodes side by side, each on inputs of its own."""
    interpreter = Interpreter(graph)
    operands = [
        [operand for operand in node.all_input_nodes if operand.op != "get_attr"] for node in nodes
    ]

    def run(inputs: list[list[Any]], anchor: torch.Tensor) -> list[Any]:
        results = [-anchor]  # Nodes such as arange read no tensor, and others give their input.
        for node, names, values in zip(nodes, operands, inputs, strict=True):
            attributes = (n for n in node.all_input_nodes if n.op == "get_attr")
            interpreter.env = {n: interpreter.fetch_attr(str(n.target)) for n in attributes}
            interpreter.env.update(zip(names, values, strict=True))
            results.append(interpreter.run_node(node))
        return results

    inputs = [[tree_map(_made_up, example_of(n)) for n in names] for names in operands]
    options = {"device": "cpu", "effort": 0}
    function = CompiledFunction(run, inspect.signature(run), options, {})
    function.prepare([inputs, torch.zeros(1)], {})


def _made_up(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    shape = [2 if hint_of(size) is None else hint_of(size) for size in value.shape]
    return torch.empty(shape, dtype=value.dtype, device=value.device)
