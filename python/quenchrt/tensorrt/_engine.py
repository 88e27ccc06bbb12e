"""Engines, and the runtime that opens their plans."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._native import Error
from ._basics import Dims, IHostMemory, Scoped, bit, to_buffer, to_dims
from ._callbacks import GpuAllocatorAdapter, IGpuAllocator, IStreamReader, IStreamReaderV2
from ._context import IExecutionContext
from ._enums import (
    DataType,
    EngineCapability,
    EngineStat,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    ProfilingVerbosity,
    SerializationFlag,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from ._inspector import EngineInspector
from ._logging import ErrorRecorder, ILogger, Log
from ._release import RELEASE
from ._runtime_config import IRuntimeConfig, ISerializationConfig

_Strategy = ExecutionContextAllocationStrategy

Binding = int | str
"""In release 8, each profile has a binding for each tensor, with an index and a name."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """An input or output. Scripts ask about these on every run, so they are read once."""

    index: int
    name: str
    is_input: bool
    dtype: DataType
    shape: list[int]
    is_shape_tensor: bool


class ICudaEngine(Scoped):
    __slots__ = (
        "__weakref__",
        "_bindings",
        "_by_name",
        "_inspector",
        "_log",
        "_native",
        "_tensors",
        "weight_streaming_budget",
        "weight_streaming_budget_v2",
    )
    # All weights stay on the device, so none can be streamed.
    streamable_weights_size = weight_streaming_scratch_memory_size = 0
    minimum_weight_streaming_budget = 0
    error_recorder = ErrorRecorder()
    tactic_sources = sum(map(bit, TacticSource))
    num_aux_streams = 0
    engine_capability = EngineCapability.STANDARD
    hardware_compatibility_level = HardwareCompatibilityLevel.NONE

    def __init__(self, native: _native.CudaEngine, log: Log) -> None:
        self._native, self._log = native, log
        self._tensors = [
            Tensor(index, name, is_input, DataType(dtype), shape, on_host)
            for index, (name, is_input, dtype, shape, on_host) in enumerate(native.tensors())
        ]
        self._by_name = {tensor.name: tensor for tensor in self._tensors}
        self._bindings = native.binding_names()
        self._inspector: _native.Inspector | None = None
        self.weight_streaming_budget = self.weight_streaming_budget_v2 = 0

    @property
    def name(self) -> str:
        return self._native.name()

    @property
    def profiling_verbosity(self) -> ProfilingVerbosity:
        return ProfilingVerbosity(self._native.verbosity())

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return self._native.max_batch_size() is not None

    @property
    def max_batch_size(self) -> int:
        return self._native.max_batch_size() or 1

    @property
    def num_optimization_profiles(self) -> int:
        return self._native.profile_count()

    @property
    def num_layers(self) -> int:
        """The fused steps of all the profiles."""
        return self._inspect().layer_count()

    @property
    def refittable(self) -> bool:
        return _native.is_refittable(self._native)

    def get_weight_streaming_automatic_budget(self) -> int:
        return 0

    def serialize(self) -> IHostMemory:
        return IHostMemory(_native.serialize_engine(self._native, None))

    def create_serialization_config(self) -> ISerializationConfig:
        config = ISerializationConfig()
        if _native.strips_plan(self._native):
            config.set_flag(SerializationFlag.EXCLUDE_WEIGHTS)
        return config

    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory | None:
        excludes = config.get_flag(SerializationFlag.EXCLUDE_WEIGHTS)
        with self._log.catching():
            return IHostMemory(_native.serialize_engine(self._native, excludes))
        return None

    def get_engine_stat(self, stat: EngineStat = EngineStat.TOTAL_WEIGHTS_SIZE) -> int:
        """In bytes."""
        is_total = EngineStat(stat) is EngineStat.TOTAL_WEIGHTS_SIZE
        return self._native.weight_bytes() if is_total else _native.stripped_bytes(self._native)

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig(_Strategy.STATIC)

    def create_execution_context(
        self,
        strategy: _Strategy | IRuntimeConfig = _Strategy.STATIC,
        *,
        runtime_config: IRuntimeConfig | None = None,
    ) -> IExecutionContext | None:
        """Whatever the strategy, a context allocates what it is not given, on first need."""
        config = strategy if isinstance(strategy, IRuntimeConfig) else IRuntimeConfig(strategy)
        with self._log.catching():
            return IExecutionContext(self, runtime_config or config)
        return None

    def create_execution_context_without_device_memory(self) -> IExecutionContext | None:
        return self.create_execution_context(_Strategy.USER_MANAGED)

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    # Memory

    @property
    def device_memory_size(self) -> int:
        profiles = range(self.num_optimization_profiles)
        return max(map(self.get_device_memory_size_for_profile, profiles))

    device_memory_size_v2 = device_memory_size

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        with self._log.catching():
            return self._native.device_memory_size(profile_index)
        return 0

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    # Tensors, by name

    @property
    def num_io_tensors(self) -> int:
        return len(self._tensors)

    def get_tensor_name(self, index: int) -> str | None:
        try:
            return self._native.tensor_name(index)
        except Error as error:
            self._log.error(error)
            return None

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        tensor = self._by_name.get(name)
        if tensor is None:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if tensor.is_input else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name: str) -> DataType:
        tensor = self._named(name)
        return tensor.dtype if tensor else DataType.FLOAT

    def get_tensor_shape(self, name: str) -> Dims:
        tensor = self._named(name)
        return to_dims(tensor.shape if tensor else None)

    def is_shape_inference_io(self, name: str) -> bool:
        tensor = self._named(name)
        return tensor is not None and tensor.is_shape_tensor

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return TensorFormat.LINEAR

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        dtype = self.get_tensor_dtype(name).name
        label = {"FLOAT": "FP32", "HALF": "FP16"}.get(dtype, dtype)
        return f"Row major linear {label} format (kLINEAR)"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return int(self.get_tensor_dtype(name).itemsize)

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        """Min, opt and max. All three are invalid if there is no such input or profile."""
        if tensor := self._named(name):
            with self._log.catching():
                return list(map(to_dims, self._native.profile_shapes(tensor.index, profile_index)))
        return [to_dims(None) for _ in range(3)]

    def get_tensor_profile_values(self, profile_index: int, name: str) -> list[list[int]]:
        """Min, opt and max of a shape input, if the profile gave them."""
        return self._native.profile_values(name, profile_index)

    # Bindings, as release 8 had them

    @property
    def num_bindings(self) -> int:
        if RELEASE != 8:
            # Scripts take its presence to mean release 8, and some are then unsafe on this one.
            raise AttributeError(
                f"TensorRT {RELEASE} has no ICudaEngine.num_bindings. For a script that was "
                "written for 7.x or 8.x, set the environment variable QUENCH_TENSORRT_API=8"
            )
        return len(self._bindings)

    def __len__(self) -> int:
        return len(self._bindings if RELEASE == 8 else self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._bindings[: len(self)])

    def __getitem__(self, key: Binding) -> Any:
        """The index for a name, or the name for an index."""
        if isinstance(key, str):
            return self.get_binding_index(key)
        return self._bindings[: len(self)][key]

    def get_binding_index(self, name: str) -> int:
        if name in self._by_name:
            return self._by_name[name].index
        return self._bindings.index(name) if name in self._bindings else -1

    def get_binding_name(self, index: int) -> str | None:
        return self._bindings[index] if self._bound(index) else None

    def binding_is_input(self, index: Binding = -1, *, name: str | None = None) -> bool:
        tensor = self._bound(name or index)
        return tensor is not None and tensor.is_input

    def get_binding_shape(self, index: Binding = -1, *, name: str | None = None) -> Dims:
        tensor = self._bound(name or index)
        return to_dims(tensor.shape if tensor else None)

    def get_binding_dtype(self, index: Binding = -1, *, name: str | None = None) -> DataType:
        tensor = self._bound(name or index)
        return tensor.dtype if tensor else DataType.FLOAT

    def get_binding_format(self, index: Binding) -> TensorFormat:
        return TensorFormat.LINEAR

    def is_shape_binding(self, binding: Binding) -> bool:
        tensor = self._bound(binding)
        return tensor is not None and tensor.is_shape_tensor

    def is_execution_binding(self, binding: Binding) -> bool:
        return not self.is_shape_binding(binding)

    def get_location(self, index: Binding) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_binding(index) else TensorLocation.DEVICE

    def get_profile_shape(self, profile_index: int, binding: Binding) -> list[Dims]:
        tensor = self._bound(binding)
        if tensor is None:
            return [to_dims(None) for _ in range(3)]
        return self.get_tensor_profile_shape(tensor.name, profile_index)

    def get_profile_shape_input(self, profile_index: int, binding: Binding) -> list[list[int]]:
        tensor = self._bound(binding)
        return self.get_tensor_profile_values(profile_index, tensor.name) if tensor else []

    def _inspect(self) -> _native.Inspector:
        if self._inspector is None:
            self._inspector = self._native.inspect()
        return self._inspector

    # Each look-up logs what it does not find.

    def _named(self, name: str) -> Tensor | None:
        if tensor := self._by_name.get(name):
            return tensor
        with self._log.catching():
            return self._tensors[self._native.index_of(str(name))]
        return None

    def _bound(self, binding: Binding) -> Tensor | None:
        if isinstance(binding, str) and binding in self._by_name:
            return self._by_name[binding]
        try:
            return self._tensors[self._native.tensor_of_binding(binding)]
        except Error as error:
            self._log.error(error)
            return None


class Runtime(Scoped):
    __slots__ = (
        "DLA_core",
        "__weakref__",
        "_log",
        "engine_host_code_allowed",
        "gpu_allocator",
        "max_threads",
        "temporary_directory",
    )
    num_DLA_cores = 0
    error_recorder = ErrorRecorder()

    def __init__(self, logger: ILogger) -> None:
        self._log = Log(logger)
        self._log.introduce()
        self.DLA_core, self.max_threads = -1, 1
        self.engine_host_code_allowed = False
        self.gpu_allocator: IGpuAllocator | None = None
        self.temporary_directory: str | None = None

    @property
    def logger(self) -> ILogger:
        return self._log.logger

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        """Takes a plan's bytes, or a stream reader that gives them.

        Its machine code runs only with `engine_host_code_allowed` or QUENCH_TRUST_CODE.
        """
        if isinstance(serialized_engine, IStreamReader | IStreamReaderV2):
            serialized_engine = _read_all(serialized_engine)
        plan = to_buffer(serialized_engine, "the plan (None if its build failed: see the log)")
        trusts_code = bool(self.engine_host_code_allowed)
        log = self._log.inherited()
        allocator = GpuAllocatorAdapter.of(self.gpu_allocator)
        try:
            native = _native.CudaEngine.deserialize(plan, log.write, trusts_code, allocator)
            return ICudaEngine(native, log)
        except Error as error:
            self._log.error(f"cannot deserialize the engine: {error}")
            return None


def _read_all(reader: IStreamReader | IStreamReaderV2) -> bytearray:
    size, content = 1 << 24, bytearray()
    while chunk := reader.read(size) if isinstance(reader, IStreamReader) else reader.read(size, 0):
        content += chunk
    return content
