"""Traces one call with torch.export, as a function from a list of tensors to a list of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from .arguments import Call, flatten, unflatten
from .problems import Unsupported, log, root_cause
from .results import Template

Axes = Mapping[str, set[int]]
"""By an input's name. An integer counts as one axis."""


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    inputs: list[str]
    """The call's tensors and dynamic integers. In the program, the given weights follow them."""
    weights: list[str]
    """The weights that were given, and then those that the program holds."""
    held: list[torch.Tensor]
    template: Template
    written: list[str]
    """The inputs and weights that change in place. Their new values follow the outputs."""

    def traced_inputs(self) -> list[Any]:
        nodes = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        specs = self.program.graph_signature.input_specs
        return [nodes[spec.arg.name].meta["val"] for spec in specs if spec.target is None]

    def traced_outputs(self) -> list[Any]:
        return [node.meta["val"] for node in self.program.graph.output_node().args[0]]


def capture(
    function: Callable[..., Any], call: Call, weights: Sequence[torch.Tensor], dynamic: Axes
) -> Capture:
    """Traces function(*weights, *args, **kwargs)."""
    inputs = [
        name
        for name in call.positions
        if isinstance(call.leaf(name), torch.Tensor) or dynamic.get(name)
    ]
    given = [f"weight {i}" for i in range(len(weights))]
    # Stand-ins, since export would take a tensor that is passed twice for one input.
    examples = [_stand_in(call.leaf(name)) for name in inputs] + [w.detach() for w in weights]
    dims = [
        dict.fromkeys(dynamic.get(name, ()), Dim.AUTO) if torch.is_tensor(example) else Dim.AUTO
        for name, example in zip(inputs + given, examples, strict=True)
    ]
    notes: list[tuple[Template, list[str]]] = []
    flat = _Flat(function, call, inputs, given, notes.append)
    try:
        program = torch.export.export(flat, (examples,), dynamic_shapes=(dims,), strict=False)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"torch.export failed: {root_cause(error)}") from error
    examples.clear()  # The watch would take these for views through which others may write.
    program.example_inputs = None
    held = {**program.state_dict, **program.constants}
    if not all(map(torch.is_tensor, held.values())):
        raise Unsupported("the code uses a TorchScript object")
    captured = Capture(program, inputs, given + list(held), list(held.values()), *notes[-1])
    _warn_of_fixed_axes(captured, dynamic)
    return captured


def _warn_of_fixed_axes(captured: Capture, dynamic: Axes) -> None:
    for name, value in zip(captured.inputs, captured.traced_inputs(), strict=False):
        for axis in dynamic.get(name, ()) if torch.is_tensor(value) else ():
            if is_concrete_int(value.shape[axis]) and value.shape[axis] > 1:
                log.warning(
                    'Quench needs an engine for each size of axis %d of "%s", as the code takes it '
                    "for a Python number. Write x.shape[0] for len(x), and do not loop over it",
                    axis,
                    name,
                )


def _stand_in(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.layout != torch.strided or leaf.is_nested:
        raise Unsupported("an input is a sparse or nested tensor")
    return torch.empty_like(leaf, requires_grad=False)


class _Flat(torch.nn.Module):
    """Also gives what changes in place as outputs, since the ONNX exporter drops such changes."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        inputs: list[str],
        given: list[str],
        note: Callable[[tuple[Template, list[str]]], None],
    ) -> None:
        super().__init__()
        self.module = function
        self._call = call
        self._inputs = inputs
        self._given = given
        self._note = note

    def forward(self, values: list[Any]) -> tuple[Any, ...]:
        inputs, weights = values[: len(self._inputs)], values[len(self._inputs) :]
        leaves = list(self._call.leaves)
        for name, value in zip(self._inputs, inputs, strict=True):
            leaves[self._call.positions[name]] = value
        args, kwargs = unflatten(leaves, self._call.layout)
        before = {
            name: (tensor, tensor._version, tensor.shape)
            for name, tensor in self._tensors(values).items()
        }

        result = self.module(*weights, *args, **kwargs)

        leaves_after, layout_after = flatten(args, kwargs)
        if layout_after != self._call.layout or [*map(id, leaves_after)] != [*map(id, leaves)]:
            raise Unsupported("the code changes a list or dict that it is given")
        written = {}
        for name, tensor in self._tensors(values).items():
            if name not in before:
                raise Unsupported(f'the code adds the buffer "{name}". Run it once beforehand')
            old, version, shape = before[name]
            if tensor is not old or tensor._version != version:
                if tensor.shape != shape:
                    raise Unsupported(f'the code changes the shape of "{name}"')
                written[name] = tensor.clone()
        template = Template(result, inputs)
        outputs, template.outputs = template.outputs, []
        if not outputs and not written:
            raise Unsupported("the code computes no tensor")
        self._note((template, list(written)))
        return (*outputs, *written.values())

    def _tensors(self, values: list[Any]) -> dict[str, torch.Tensor]:
        named = zip(self._inputs + self._given, values, strict=True)
        tensors = {name: value for name, value in named if isinstance(value, torch.Tensor)}
        return {**tensors, **dict(self.named_parameters()), **dict(self.named_buffers())}
