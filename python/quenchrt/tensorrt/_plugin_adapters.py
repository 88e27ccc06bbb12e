"""Plugins that are written in Python, as python/native/tensorrt_python_plugins.cpp calls them."""

from typing import Any

import numpy as np

from ._basics import Dims
from ._enums import DataType, PluginCapabilityType, PluginFieldType, TensorRTPhase
from ._plugin_interfaces import (
    NUMPY_FIELDS,
    DynamicPluginTensorDesc,
    IExprBuilder,
    IPluginCreator,
    PluginField,
    PluginFieldCollection,
    PluginTensorDesc,
    native_fields,
)

_Descs = list[tuple[list[int], int]]
_Ranges = list[tuple[tuple[list[int], int], list[int], list[int], list[int]]]
_Fields = list[tuple[str, bytes, int, int]]
_Formulas = tuple[list[list[int]], list[list[int]]]


def _descs(descs: _Descs) -> list[PluginTensorDesc]:
    return [PluginTensorDesc(Dims(shape), DataType(dtype)) for shape, dtype in descs]


def _ranges(ranges: _Ranges) -> list[DynamicPluginTensorDesc]:
    return [DynamicPluginTensorDesc(_descs([desc])[0], *map(Dims, rest)) for desc, *rest in ranges]


def _formulas(builder: IExprBuilder, outputs: Any) -> _Formulas:
    return builder._steps, [[size._term for size in shape] for shape in outputs]


class V3Adapter:
    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    @property
    def _build(self) -> Any:
        return self._plugin.get_capability_interface(PluginCapabilityType.BUILD)

    @property
    def _runtime(self) -> Any:
        return self._plugin.get_capability_interface(PluginCapabilityType.RUNTIME)

    def key(self) -> list[str]:
        core = self._plugin.get_capability_interface(PluginCapabilityType.CORE)
        return [core.plugin_name, core.plugin_version, core.plugin_namespace]

    def clone(self) -> "V3Adapter":
        return V3Adapter(self._plugin.clone())

    def output_count(self) -> int:
        return int(self._build.num_outputs)

    def output_types(self, inputs: list[int]) -> list[int]:
        return list(map(int, self._build.get_output_data_types(list(map(DataType, inputs)))))

    def output_shapes(self, inputs: list[list[int]], count: int) -> _Formulas:
        """After `count` shapes come the values of the shape inputs."""
        builder = IExprBuilder(inputs)
        shapes, values = builder._inputs[:count], builder._inputs[count:]
        return _formulas(builder, self._build.get_output_shapes(shapes, values, builder))

    def supports(self, position: int, all: _Ranges, inputs: int) -> bool:
        return bool(self._build.supports_format_combination(position, _ranges(all), inputs))

    def configure(self, inputs: _Ranges, outputs: _Ranges) -> None:
        self._build.configure_plugin(_ranges(inputs), _ranges(outputs))

    def workspace(self, inputs: _Ranges, outputs: _Ranges) -> int:
        return int(self._build.get_workspace_size(_ranges(inputs), _ranges(outputs)))

    def first_tactic(self) -> int:
        return int(next(iter(self._build.get_valid_tactics()), 0))

    def fields(self) -> _Fields:
        return native_fields(self._runtime.get_fields_to_serialize())

    def attach(self) -> "V3Adapter":
        return V3Adapter(self._runtime.attach_to_context(None))

    def set_tactic(self, tactic: int) -> None:
        self._runtime.set_tactic(tactic)

    def set_shapes(self, inputs: _Descs, outputs: _Descs) -> None:
        self._descs = _descs(inputs), _descs(outputs)
        self._runtime.on_shape_change(*self._descs)

    def enqueue(self, *addresses: Any) -> None:
        self._runtime.enqueue(*self._descs, *addresses)


class V2Adapter:
    """An IPluginV2DynamicExt, whose state is saved as one field."""

    def __init__(self, plugin: Any) -> None:
        self._plugin, self._is_initialized = plugin, False

    def __del__(self) -> None:
        if self._is_initialized:
            self._plugin.terminate()

    def _initialize(self) -> None:
        if not self._is_initialized and (status := self._plugin.initialize()):
            raise RuntimeError(f"initialize failed, with the status {status}")
        self._is_initialized = True

    def key(self) -> list[str]:
        return [
            self._plugin.plugin_type,
            self._plugin.plugin_version,
            self._plugin.plugin_namespace,
        ]

    def clone(self) -> "V2Adapter":
        return V2Adapter(self._plugin.clone())

    def output_count(self) -> int:
        return int(self._plugin.num_outputs)

    def output_types(self, inputs: list[int]) -> list[int]:
        types = list(map(DataType, inputs))
        return [int(self._plugin.get_output_datatype(i, types)) for i in range(self.output_count())]

    def output_shapes(self, inputs: list[list[int]], count: int) -> _Formulas:
        if count < len(inputs):
            raise ValueError("only an IPluginV3 may have shape inputs")
        builder = IExprBuilder(inputs)
        shape_of = self._plugin.get_output_dimensions
        return _formulas(
            builder, [shape_of(i, builder._inputs, builder) for i in range(self.output_count())]
        )

    def supports(self, position: int, all: _Ranges, inputs: int) -> bool:
        descs = [each.desc for each in _ranges(all)]
        return bool(self._plugin.supports_format_combination(position, descs, inputs))

    def configure(self, inputs: _Ranges, outputs: _Ranges) -> None:
        self._plugin.configure_plugin(_ranges(inputs), _ranges(outputs))

    def workspace(self, inputs: _Ranges, outputs: _Ranges) -> int:
        largest = (
            [PluginTensorDesc(each.max, each.desc.type) for each in _ranges(side)]
            for side in (inputs, outputs)
        )
        return int(self._plugin.get_workspace_size(*largest))

    def first_tactic(self) -> int:
        return 0

    def fields(self) -> _Fields:
        self._initialize()
        return native_fields(
            [PluginField("state", self._plugin.serialize(), PluginFieldType.UNKNOWN)]
        )

    def attach(self) -> "V2Adapter":
        self._initialize()
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        """It has only one."""

    def set_shapes(self, inputs: _Descs, outputs: _Descs) -> None:
        self._descs = _descs(inputs), _descs(outputs)
        self.configure(
            *([(desc, desc[0], desc[0], desc[0]) for desc in side] for side in (inputs, outputs))
        )

    def enqueue(self, *addresses: Any) -> None:
        if status := self._plugin.enqueue(*self._descs, *addresses):
            raise RuntimeError(f"enqueue failed, with the status {status}")


class CreatorAdapter:
    def __init__(self, creator: Any, namespace: str) -> None:
        self._creator, self._namespace = creator, namespace

    def key(self) -> list[str]:
        return [self._creator.name, self._creator.plugin_version, self._namespace]

    def field_names(self) -> _Fields:
        return [(each.name, b"", int(each.type), 0) for each in self._creator.field_names]

    def create(
        self, name: str, given: list[tuple[str, bytes, int]], phase: int
    ) -> V2Adapter | V3Adapter:
        fields = PluginFieldCollection()
        for label, data, number in given:
            kind = PluginFieldType(number)
            fields.append(
                PluginField(label, np.frombuffer(data, NUMPY_FIELDS.get(kind, "int8")).copy(), kind)
            )
        creator: Any = self._creator
        if not isinstance(self._creator, IPluginCreator):
            return V3Adapter(creator.create_plugin(name, fields, TensorRTPhase(phase)))
        if TensorRTPhase(phase) is TensorRTPhase.RUNTIME:
            return V2Adapter(creator.deserialize_plugin(name, given[0][1]))
        return V2Adapter(creator.create_plugin(name, fields))
