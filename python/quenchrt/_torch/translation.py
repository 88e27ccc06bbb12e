"""From an exported program to ONNX, with PyTorch's exporter.

That is the slow step, so its result is cached. The weights are left out, as inputs: an entry is
small, and it still serves when they have changed.
"""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .. import _native
from .._compile import require_exporter
from . import cache
from .capture import Capture
from .problems import Unsupported, log, root_cause

_OPSET = 23
# Operators whose meaning the versions in a cache key settle.
_STABLE_NAMESPACES = ("aten", "prims")


@dataclass(frozen=True)
class Translation:
    model: bytes
    """An ONNX model whose inputs are those of the capture, and then its weights."""
    guards: str
    """A Python expression over the inputs' sizes, which says whether the trace holds for them."""

    def holds_for(self, sizes: Sequence[int]) -> bool:
        return bool(ShapeEnv().evaluate_guards_expression(self.guards, sizes))


def translate(capture: Capture) -> Translation:
    sizes = [
        size
        for value in capture.traced_inputs()[: len(capture.inputs)]
        for size in (value.shape if isinstance(value, torch.Tensor) else [value])
    ]
    key = _key(capture, _guards(sizes))
    if key and (entry := cache.find(key)):
        guards, _, model = entry.partition(b"\0")
        found = Translation(model, guards.decode())
        if found.holds_for([s if isinstance(s, int) else s.node.hint for s in sizes]):
            log.info("Quench found the exported graph in its cache")
            return found

    exported = _export(capture.program)
    signature = exported.exported_program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    unseen = [name for name in changed if name not in capture.written]
    written_inputs = [name for name in capture.written if name not in changed]
    if unseen or len(signature.user_inputs_to_mutate) > len(written_inputs):
        raise Unsupported(
            f"the code changes {unseen[0] if unseen else 'an input'} in a way that cannot be "
            "exported, as a batch norm does in training. Call eval() on the module"
        )
    # The exporter traces again, and may rely on more of the sizes.
    translation = Translation(_without_weights(exported.model, capture), _guards(sizes))
    if key:
        cache.store(key, translation.guards.encode() + b"\0" + translation.model)
    return translation


def to_onnx(program: ExportedProgram) -> Any:
    """Gives an ONNXProgram, with its weights."""
    require_exporter()
    exported = _export(program)
    if changed := list(exported.exported_program.graph_signature.buffers_to_mutate.values()):
        raise Unsupported(
            f'the program changes its buffer "{changed[0]}", which an engine cannot do. '
            "Export the module in eval mode, or use quenchrt.compile"
        )
    return exported


def _export(program: ExportedProgram) -> Any:
    # Importing onnxscript takes seconds, which the cache spares.
    from .attention import attention
    from .convolution import conv3d

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code.
            return torch.onnx.export(
                program,
                opset_version=_OPSET,
                custom_translation_table={
                    torch.ops.aten.scaled_dot_product_attention.default: attention,
                    torch.ops.aten.conv3d.default: conv3d,
                },
                optimize=False,  # It would fold weights into the graph, and Quench does its work.
                verbose=False,
            )
    except Exception as error:
        raise Unsupported(f"the export to ONNX failed: {root_cause(error)}") from error


def _without_weights(model: Any, capture: Capture) -> bytes:
    import onnx_ir
    from onnx_ir.passes import common

    graph = model.graph
    for name in capture.weights[len(capture.weights) - len(capture.held) :]:
        weight = graph.initializers.pop(name, None) or onnx_ir.Value(name=name)
        weight.const_value = None
        graph.inputs.append(weight)
    # Each output gets a value of its own, since one value has only one name.
    for i, name in enumerate(capture.template.names + [f"new {n}" for n in capture.written]):
        copy = onnx_ir.node("Identity", [graph.outputs[i]])
        graph.append(copy)
        graph.outputs[i] = copy.outputs[0]
        copy.outputs[0].name = name
    for value, name in zip(graph.inputs, capture.inputs + capture.weights, strict=True):
        value.name = name
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    content: bytes = onnx_ir.to_proto(model).SerializeToString()
    return content


def _guards(sizes: Sequence[Any]) -> str:
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    shapes = symbolic[0].node.shape_env if symbolic else ShapeEnv()
    return shapes.produce_guards_expression(sizes, ignore_static=False) or "True"


def _key(capture: Capture, guards: str) -> str | None:
    """None if the program calls a user's operator, whose code may have changed."""
    program = capture.program
    modules = list(program.graph_module.modules())
    for module in modules:
        for node in module.graph.nodes:
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            if is_operator and node.target.namespace not in _STABLE_NAMESPACES:
                return None
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    facts = [
        [_native.version, torch.__version__, version("onnxscript"), _OPSET],
        [module.code for module in modules],
        [(v.dtype, v.device, v.shape, v.stride()) if torch.is_tensor(v) else v for v in values],
        [spec.target for spec in program.graph_signature.input_specs],
        [capture.inputs, capture.weights, capture.template.names, capture.written],
        [guards, autocast_state(), torch.get_default_dtype()],
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in ("cpu", "cuda")
    )
