"""Fits a graph of Dynamo's to an engine, which takes tensors and gives new, row-major ones."""

from collections import Counter
from collections.abc import Sequence
from operator import add, getitem, mul, sub, truediv
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

_WEIGHT = "quench_weight"
_CONSTANT = "quench_constant"
_ARITHMETIC = (add, sub, mul, truediv)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def hint_of(size: Any) -> Any:
    """A number's value in the traced call. None if data decides it."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if is_symbolic else size


def mark_inputs(graph: GraphModule, inputs: Sequence[Any]) -> None:
    """Dynamo passes parameters, buffers and some floats as it does other tensors."""
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        if isinstance(value, torch.nn.Parameter) or is_buffer:
            node.meta[_WEIGHT] = not free_symbols(example_of(node))
        else:
            node.meta[_CONSTANT] = _is_constant_float(node)


def _is_constant_float(node: Node) -> bool:
    """A float comes as a tensor if it has been seen to vary, and with dynamic=True in any case.
    Only arithmetic can take it so: an epsilon or a scale factor must be known in the export."""
    value = example_of(node)
    is_float = _is_dense(value) and value.is_cpu and value.dtype == torch.float64 and not value.ndim
    if not is_float or any(user.target != "item" for user in node.users):
        return False
    has_varied = torch._dynamo.config.assume_static_by_default
    uses = [use for item in node.users for use in item.users]
    return not (has_varied and all(use.target in _ARITHMETIC for use in uses))


class Boundary:
    """graph(*args) is epilogue(args, core(*weights, *inputs)), with both picked from args.

    The epilogue makes views in PyTorch. Later code may write through an output that shares memory
    with an input or another output, and may rely on an output's strides.
    """

    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        self._placeholders = placeholders = list(graph.find_nodes(op="placeholder"))
        self.weights = [i for i, node in enumerate(placeholders) if node.meta.get(_WEIGHT)]
        sizes = _sizes_of_tensors(placeholders)
        self.inputs = [
            i for i, node in enumerate(placeholders) if i not in self.weights and node not in sizes
        ]
        self.floats = [k for k, i in enumerate(self.inputs) if placeholders[i].meta.get(_CONSTANT)]
        """The inputs that come as tensors, but which the core takes as Python numbers."""
        self.dynamic_axes = [_dynamic_axes(example_of(placeholders[i])) for i in self.inputs]

        self._core = core = Graph()
        self._inner = {
            placeholders[i]: core.placeholder(placeholders[i].name)
            for i in self.weights + self.inputs
        }
        for node, (tensor, axis) in sizes.items():
            self._inner[node] = core.call_method("size", (self._inner[tensor], axis))
        for node in placeholders:
            if node.meta.get(_CONSTANT):
                self._inner.update(dict.fromkeys(node.users, self._inner[node]))
        result = core.graph_copy(graph, self._inner)

        outputs = graph.output_node().all_input_nodes
        owners = Counter(s for node in {*placeholders, *outputs} for s in _storages(node))
        self._shared = {storage for storage, count in owners.items() if count > 1}
        self._epilogue = Graph()
        self._args, self._results = map(self._epilogue.placeholder, ("args", "results"))
        self._outer: dict[Node, Node] = {}
        self._core_outputs: list[Node] = []
        self._epilogue.output(map_arg(graph.output_node().args[0], self._outside))

        self.epilogue = None
        calls = [node for node in self._epilogue.nodes if node.op.startswith("call")]
        if all(node.args[0] is self._results for node in calls if node.args):
            core.output(result)
        else:
            core.output(tuple(self._core_outputs))
            self.epilogue = GraphModule(module, self._epilogue).forward
        self.core = GraphModule(module, core)
        self.is_empty = not any(
            node.op.startswith("call") and _storages(node) and _viewed_by(node) is None
            for node in graph.nodes
        )
        """Whether the graph makes no new tensor, which leaves an engine nothing to gain."""

    def _outside(self, node: Node) -> Node:
        if node not in self._outer:
            self._outer[node] = self._make_outside(node)
        return self._outer[node]

    def _make_outside(self, node: Node) -> Node:
        if node.op == "placeholder":
            return self._epilogue.call_function(
                getitem, (self._args, self._placeholders.index(node))
            )
        base = _viewed_by(node)
        if base is not None and _storages(node) & self._shared:
            if example_of(node) is example_of(base):  # In place, which the engine has done.
                return self._outside(base)
            return self._epilogue.node_copy(node, self._outside)

        inner = self._inner[node]
        outer = self._epilogue.call_function(getitem, (self._results, len(self._core_outputs)))
        order = _memory_order(example_of(node))
        if order != sorted(order):
            inner = self._core.call_method("permute", (inner, order))
            inverse = [order.index(axis) for axis in sorted(order)]
            outer = self._epilogue.call_method("permute", (outer, inverse))
        self._core_outputs.append(inner)
        return outer


def _sizes_of_tensors(placeholders: Sequence[Node]) -> dict[Node, tuple[Node, int]]:
    """Dynamo also passes each dynamic size by itself. Gives a tensor and an axis that have it."""
    axes = {
        size.node.expr: (node, axis)
        for node in placeholders
        if isinstance(example_of(node), torch.Tensor)
        for axis, size in enumerate(example_of(node).shape)
        if isinstance(size, torch.SymInt)
    }
    return {
        node: axes[example_of(node).node.expr]
        for node in placeholders
        if isinstance(example_of(node), torch.SymInt) and example_of(node).node.expr in axes
    }


def _dynamic_axes(value: Any) -> set[int]:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return {
        i for i, size in enumerate(sizes) if isinstance(size, torch.SymInt) and free_symbols(size)
    }


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _storages(node: Node) -> set[int]:
    return {t.untyped_storage()._cdata for t in tree_leaves(example_of(node)) if _is_dense(t)}


def _viewed_by(node: Node) -> Node | None:
    """The operand whose memory the node's result shares."""
    storages = _storages(node)
    return next((n for n in node.all_input_nodes if storages and storages <= _storages(n)), None)


def _memory_order(value: Any) -> list[int]:
    """A tensor's axes, from the largest stride to the least. Empty if it is row-major already."""
    if not _is_dense(value):
        return []
    strides = [hint_of(stride) for stride in value.stride()]
    steps = [step for step, size in zip(strides, value.shape, strict=True) if hint_of(size) != 1]
    if not all(strides) or steps == sorted(steps, reverse=True):
        return []
    return sorted(range(value.ndim), key=lambda axis: -strides[axis])
