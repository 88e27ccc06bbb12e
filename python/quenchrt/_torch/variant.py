"""One trace of a function, built into an engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch

from .._arguments import Profile
from .._build import build
from .._engine import Engine
from .._frameworks import framework_of
from .._native import Error
from .arguments import Call, picker, sizes_of
from .capture import Capture
from .problems import Unsupported, log
from .translation import translate
from .watch import WeightWatch, host_bytes

# Without `shapes`, the profile reaches this factor of elements to either side of the first call.
# A wider one would be tuned at its ends too, where the sizes may be impossible.
_PROFILE_REACH = 3


@dataclass(frozen=True)
class Built:
    """An engine, with some values of the weights in it."""

    engine: Engine
    feeds: list[tuple[str, int]]
    """The engine's inputs, each with its position among the call's inputs and then the weights."""
    frozen: list[int]
    """The positions, likewise, of the weights that are in the engine."""
    frozen_of: Callable[[Sequence[Any]], Sequence[Any]]
    watch: WeightWatch
    takes_only_inputs: bool
    """Whether its feeds are just the call's inputs, which are on its device."""

    def is_current(self, values: list[Any]) -> bool:
        return self.watch.is_quiet(self.frozen_of(values))


Launch = tuple[Built, list[Any], Error | None]
"""A run's outputs, or its failure. Neither counts if the engine's weights prove stale."""


class Variant:
    def __init__(
        self,
        capture: Capture,
        call: Call,
        given: Sequence[torch.Tensor],
        options: Mapping[str, Any],
    ) -> None:
        self.inputs = capture.inputs
        self.held = capture.held
        self._template = capture.template
        self._names = capture.inputs + capture.weights
        self._written = [self._names.index(name) for name in capture.written]
        self._constants = {n: s for n, s in call.sizes().items() if n not in capture.inputs}
        values = [*map(call.leaf, self.inputs), *given, *self.held]
        self._weight_types = _types(values[len(self.inputs) :])

        outputs = capture.traced_outputs()
        self._dtypes = [out.dtype if torch.is_tensor(out) else None for out in outputs]
        tensors = [value for value in values + outputs if torch.is_tensor(value)]
        self._device = _device_for(tensors)
        self._framework = framework_of(torch.empty(0, device=self._device))
        self.is_asynchronous = _is_asynchronous(self._device)
        self._stray_outputs = [
            (i, out.device if torch.is_tensor(out) else None)
            for i, out in enumerate(outputs)
            if not self._is_home(out)
        ]

        self._translation = translate(capture)
        self._options = dict(options)
        if self._options.get("device", "auto") == "auto":
            self._options["device"] = self._device
        self._shapes = {name: sizes_of(call.leaf(name)) for name in self.inputs}
        # Weights that the engine takes on every run, since they change.
        self._fed = {i for i, v in enumerate(values) if any(v is values[w] for w in self._written)}
        self._last_changed: set[int] = set()
        self._runs = 0  # Since the last build.
        self.built = self._build(values)

    def accepts(self, sizes: Mapping[str, tuple[int, ...]]) -> bool:
        return all(sizes[name] == fixed for name, fixed in self._constants.items()) and (
            self._translation.holds_for([size for name in self.inputs for size in sizes[name]])
        )

    def writes_shared_memory(self, values: Sequence[Any]) -> bool:
        """The trace took its inputs to be distinct, so a change in one would miss the other."""
        if not self._written:
            return False
        storages = {id(v): v.untyped_storage()._cdata for v in values if torch.is_tensor(v)}
        owners = [
            *storages.values(),
            *(storages[id(v)] for v in _repeats(values, len(self.inputs))),
        ]
        return any(owners.count(storages[id(values[i])]) > 1 for i in self._written)

    def launch(self, values: list[Any]) -> Launch:
        """`values` are the inputs, the given weights and the held ones. Changes none of them."""
        built = self.built
        try:
            if built.takes_only_inputs:
                outputs = built.engine._run_checked(self._framework, values[: len(self.inputs)])
            else:
                device = self._device
                feeds = {name: torch.as_tensor(values[i], device=device) for name, i in built.feeds}
                outputs = list(built.engine.run(feeds).values())
        except Error as error:
            return built, [], error
        return built, outputs, None

    def finish(self, values: list[Any], outputs: list[Any], needs_gradient: bool) -> Any:
        self._runs += 1
        for i, device in self._stray_outputs:
            outputs[i] = outputs[i].item() if device is None else outputs[i].to(device)
        if self._written:
            with torch.no_grad():
                for i in reversed(self._written):
                    values[i].copy_(outputs.pop())
        if needs_gradient:
            outputs = _NoBackward.apply(_ANCHOR, outputs)  # type: ignore[no-untyped-call]
        return self._template.fill(values[: len(self.inputs)], outputs)

    def fits(self, values: list[Any]) -> bool:
        """Whether the weights still have the types, devices and shapes that were traced."""
        return _types(values[len(self.inputs) :]) == self._weight_types

    def refresh(self, values: list[Any]) -> None:
        """Builds the engine again, if a weight that is in it has changed."""
        frozen = self.built.frozen
        changed = {frozen[i] for i in self.built.watch.changed(self.built.frozen_of(values))}
        if changed:
            log.warning("Quench is building an engine again, as its weights have changed")
            if self._runs <= 1:  # What changes on every call is not worth a build each time.
                self._fed |= changed & self._last_changed
            self.built = self._build(values)
            self._last_changed, self._runs = changed, 0

    def _is_home(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self._device

    def _build(self, values: list[Any]) -> Built:
        model = onnx.ModelProto.FromString(self._translation.model)
        ports = list(model.graph.input)
        read = _read_names(model.graph)
        weights = [i for i in range(len(self.inputs), len(ports)) if ports[i].name in read]
        fed = [*range(len(self.inputs)), *(i for i in weights if i in self._fed)]
        # An engine learns from its inputs where to put its outputs, and on which stream.
        fed = fed or weights[:1]
        if not fed:
            raise Unsupported("the code reads no tensor")
        frozen = [i for i in weights if i not in fed]
        del model.graph.input[:]
        model.graph.input.extend(ports[i] for i in fed)

        options = {**self._options, "shapes": self._profiles(ports)}
        watch = WeightWatch([values[i] for i in frozen])
        with TemporaryDirectory(prefix="quench-") as folder:
            path = _save(model, [(ports[i], values[i]) for i in frozen], Path(folder))
            try:
                engine = build(path, **options)
            except Error as error:
                raise Unsupported(str(error)) from error
        for info, dtype in zip(engine.outputs, self._dtypes, strict=True):
            if dtype not in (None, getattr(torch, info.dtype.name, None)):
                raise Unsupported(f'the exporter made "{info.name}" {info.dtype}, not {dtype}')
        feeds = [(ports[i].name, i) for i in fed]
        only_inputs = all(i < len(self.inputs) and self._is_home(values[i]) for i in fed)
        return Built(engine, feeds, frozen, picker(frozen), watch, only_inputs)

    def _profiles(self, ports: list[onnx.ValueInfoProto]) -> list[Profile]:
        dynamic = {
            name: [not axis.HasField("dim_value") for axis in port.type.tensor_type.shape.dim]
            for name, port in zip(self.inputs, ports, strict=False)
        }
        dynamic = {name: axes for name, axes in dynamic.items() if any(axes)}
        if not dynamic:
            return []
        reach = _PROFILE_REACH ** (1 / max(map(sum, dynamic.values())))
        around = {
            name: [
                [math.ceil(size / reach) for size in self._shapes[name]],
                self._shapes[name],
                [math.floor(size * reach) for size in self._shapes[name]],
            ]
            for name in dynamic
        }

        def as_traced(name: str, shape: Sequence[int]) -> list[int]:
            sizes = zip(shape, self._shapes[name], dynamic[name], strict=True)
            return [size if is_dynamic else traced for size, traced, is_dynamic in sizes]

        return [
            {
                name: [as_traced(name, shape) for shape in profile.get(name, around[name])]
                for name in dynamic
            }
            for profile in self._options.get("shapes") or [{}]
        ]


class _NoBackward(torch.autograd.Function):
    """Without this, a backward pass would leave out the module's parameters and say nothing."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, outputs: list[Any]) -> tuple[Any, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise Error(
            "an engine computes no gradients. To train, call the module itself or put it in "
            "training mode. To keep it frozen, call it under torch.no_grad()"
        )


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def _types(weights: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(weight.dtype, weight.device, weight.shape) for weight in weights]


def _repeats(values: Sequence[Any], inputs: int) -> list[torch.Tensor]:
    """The tensors among the first `inputs` values that are passed again. Tied weights are not."""
    return [
        value
        for i, value in enumerate(values[:inputs])
        if torch.is_tensor(value) and any(value is other for other in values[i + 1 :])
    ]


def _device_for(tensors: Sequence[torch.Tensor]) -> torch.device:
    if any(tensor.is_complex() for tensor in tensors):
        raise Unsupported("an input, weight or output is complex")
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = " and ".join(sorted(map(str, devices)))
        raise Unsupported(
            f"the tensors are on {names}, but an engine has the CPU or one CUDA device"
        )
    return devices.pop() if devices else torch.device("cpu")


def _read_names(graph: onnx.GraphProto) -> set[str]:
    names: set[str] = set()
    for node in graph.node:
        names.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                names |= _read_names(attribute.g) | {output.name for output in attribute.g.output}
    return names


def _save(
    model: onnx.ModelProto, weights: list[tuple[onnx.ValueInfoProto, torch.Tensor]], folder: Path
) -> Path:
    """With the weights as external data, since a protobuf holds at most 2 GB."""
    with open(folder / "weights", "wb") as file:
        file.write(bytes(64))  # So that no weight is mistaken for the start of a text file.
        for port, weight in weights:
            tensor = model.graph.initializer.add(
                name=port.name, data_type=port.type.tensor_type.elem_type, dims=weight.shape
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(host_bytes(weight).data)
            file.write(bytes(-file.tell() % 64))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"
