"""Execution contexts. Scripts call these on every run, so the common paths are kept short."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._native import Error
from ._basics import Dims, Scoped, ShapeLike, to_address, to_dims, to_shape
from ._callbacks import ContextCallbacks, IOutputAllocator, IProfiler
from ._logging import ErrorRecorder
from ._runtime_config import IRuntimeConfig

if TYPE_CHECKING:
    from ._engine import Binding, ICudaEngine, Tensor

_DEFAULT_STREAM = 0


class IExecutionContext(Scoped):
    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_config",
        "_debug_sync",
        "_emits_profile",
        "_engine",
        "_log",
        "_memory",
        "_native",
        "name",
        "nvtx_verbosity",
        "persistent_cache_limit",
    )
    error_recorder = ErrorRecorder()

    def __init__(self, engine: "ICudaEngine", config: IRuntimeConfig) -> None:
        self._engine, self._config, self._log = engine, config, engine._log.inherited()
        self._native = _native.ExecutionContext(engine._native)
        self._callbacks = ContextCallbacks()  # The native context only borrows it.
        self._emits_profile, self._debug_sync = True, False
        self._memory = 0
        self.name = ""
        self.nvtx_verbosity = engine.profiling_verbosity
        self.persistent_cache_limit = 0

    @property
    def engine(self) -> "ICudaEngine":
        return self._engine

    def get_runtime_config(self) -> IRuntimeConfig:
        return self._config

    def set_aux_streams(self, aux_streams: Iterable[Any]) -> None:
        """No effect: an engine needs none."""

    # Profiles

    @property
    def active_optimization_profile(self) -> int:
        return self._native.profile()

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self.set_optimization_profile_async(profile_index, _DEFAULT_STREAM)

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        """Shapes that the new profile does not allow must be set again."""
        with self._log.raising():
            self._native.set_profile(profile_index)
        return True

    # Shapes

    def set_input_shape(self, name: str, shape: ShapeLike) -> bool:
        return self._set_shape(self._engine._by_name.get(name) or self._engine._named(name), shape)

    def get_tensor_shape(self, name: str) -> Dims:
        """Has -1 where a size depends on data, or on an input whose shape is not yet set."""
        return to_dims(self._shape_of(self._engine._named(name)))

    def get_tensor_strides(self, name: str) -> Dims:
        return self._strides_of(self._engine._named(name))

    def get_max_output_size(self, name: str) -> int:
        """In bytes, at the present input shapes. -1 if it is not known."""
        if tensor := self._engine._named(name):
            with self._log.catching():
                return self._native.max_output_size(tensor.index)
        return -1

    def infer_shapes(self) -> list[str]:
        """Gives the inputs that are still to be set."""
        try:
            return self._native.infer_shapes()
        except Error as error:
            self._log.error(error)
            raise RuntimeError(str(error)) from None

    @property
    def all_binding_shapes_specified(self) -> bool:
        return self._native.has_all_shapes()

    @property
    def all_shape_inputs_specified(self) -> bool:
        return self._native.has_all_shape_values()

    def set_binding_shape(self, binding: "Binding", shape: ShapeLike) -> bool:
        return self._set_shape(self._engine._bound(binding), shape)

    def get_binding_shape(self, binding: "Binding") -> Dims:
        return to_dims(self._shape_of(self._engine._bound(binding)))

    def get_strides(self, binding: "Binding") -> Dims:
        return self._strides_of(self._engine._bound(binding))

    def set_shape_input(self, binding: "Binding", shape: ShapeLike) -> bool:
        if tensor := self._engine._bound(binding):
            with self._log.catching():
                self._native.set_shape_values(tensor.index, to_shape(shape))
                return True
        return False

    def get_shape(self, binding: "Binding") -> list[int]:
        """The values of a shape input or a shape output."""
        if tensor := self._engine._bound(binding):
            with self._log.catching():
                return self._native.shape_values(tensor.index)
        return []

    def _set_shape(self, tensor: "Tensor | None", shape: ShapeLike) -> bool:
        if tensor is None:
            return False
        sizes = shape if isinstance(shape, tuple) else to_shape(shape)
        try:
            self._native.set_input_shape(tensor.index, sizes)
        except Error as error:
            return self._log.error(error)
        return True

    def _shape_of(self, tensor: "Tensor | None") -> list[int] | None:
        try:
            return None if tensor is None else self._native.shape(tensor.index)
        except Error as error:
            self._log.error(error)
            return None

    def _strides_of(self, tensor: "Tensor | None") -> Dims:
        shape = self._shape_of(tensor)
        return to_dims(None if shape is None else _native.strides_of(shape))

    # Memory

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        tensor = self._engine._by_name.get(name) or self._engine._named(name)
        if tensor is None:
            return False
        address = memory if type(memory) is int else to_address(memory)
        self._native.set_address(tensor.index, address)
        return True

    def get_tensor_address(self, name: str) -> int:
        tensor = self._engine._named(name)
        return self._native.address(tensor.index) if tensor else 0

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        tensor = self._engine._named(name)
        if tensor is None:
            return False
        callbacks = None if output_allocator is None else self._callbacks
        try:
            self._native.set_output_allocator(tensor.index, callbacks)
        except Error as error:
            return self._log.error(error)
        self._callbacks.allocators[tensor.name] = output_allocator
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        tensor = self._engine._named(name)
        return self._callbacks.allocators.get(tensor.name) if tensor else None

    def set_device_memory(self, memory: Any, size: int) -> None:
        """Lends memory for intermediate values. A run that needs more uses the context's own."""
        self._memory = to_address(memory)
        self._native.set_device_memory(self._memory, size)

    @property
    def device_memory(self) -> int:
        return self._memory

    @device_memory.setter
    def device_memory(self, memory: Any) -> None:
        self._memory = to_address(memory)
        self._native.set_device_memory(self._memory, None)

    def update_device_memory_size_for_shapes(self) -> int:
        with self._log.catching():
            return self._native.update_device_memory_size_for_shapes()
        return 0

    # Running

    def execute_async_v3(self, stream_handle: Any) -> bool:
        stream = stream_handle if type(stream_handle) is int else to_address(stream_handle)
        try:
            self._native.enqueue(stream)
        except Error as error:
            return self._cannot_run(error)
        return True

    def execute_v2(self, bindings: Iterable[Any]) -> bool:
        """Follows the caller's work on the default stream, and waits."""
        try:
            self._native.execute_bindings(_to_addresses(bindings))
        except Error as error:
            return self._cannot_run(error)
        return True

    def execute_async_v2(
        self, bindings: Iterable[Any], stream_handle: Any, input_consumed: Any = None
    ) -> bool:
        stream = stream_handle if type(stream_handle) is int else to_address(stream_handle)
        try:
            self._native.enqueue_bindings(
                _to_addresses(bindings), stream, to_address(input_consumed)
            )
        except Error as error:
            return self._cannot_run(error)
        return True

    def execute(self, batch_size: int = 1, bindings: Iterable[Any] = ()) -> bool:
        """Only an engine with an implicit batch heeds `batch_size`."""
        return self._set_batch_size(batch_size) and self.execute_v2(bindings)

    def execute_async(
        self,
        batch_size: int = 1,
        bindings: Iterable[Any] = (),
        stream_handle: Any = _DEFAULT_STREAM,
        input_consumed: Any = None,
    ) -> bool:
        if not self._set_batch_size(batch_size):
            return False
        return self.execute_async_v2(bindings, stream_handle, input_consumed)

    def set_input_consumed_event(self, event: Any) -> bool:
        """It is recorded at the end of each run, when the inputs may be overwritten."""
        self._native.set_input_consumed(to_address(event))
        return True

    def get_input_consumed_event(self) -> int:
        return self._native.input_consumed()

    def _set_batch_size(self, size: int) -> bool:
        try:
            self._native.set_batch_size(size)
        except Error as error:
            return self._cannot_run(error)
        return True

    def _cannot_run(self, error: Error) -> bool:
        return self._log.error(f"cannot run the engine: {error}")

    @property
    def debug_sync(self) -> bool:
        return self._debug_sync

    @debug_sync.setter
    def debug_sync(self, waits: bool) -> None:
        self._debug_sync = bool(waits)
        self._native.set_switches(self._emits_profile, self._debug_sync)

    # Profiling

    @property
    def profiler(self) -> IProfiler | None:
        return self._callbacks.profiler

    @profiler.setter
    def profiler(self, profiler: IProfiler | None) -> None:
        self._callbacks.profiler = profiler
        self._native.set_profiler(None if profiler is None else self._callbacks)

    @property
    def enqueue_emits_profile(self) -> bool:
        return self._emits_profile

    @enqueue_emits_profile.setter
    def enqueue_emits_profile(self, emits: bool) -> None:
        self._emits_profile = bool(emits)
        self._native.set_switches(self._emits_profile, self._debug_sync)

    def report_to_profiler(self) -> bool:
        with self._log.catching():
            self._native.report_to_profiler()
            return True
        return False


def _to_addresses(bindings: Iterable[Any]) -> list[int]:
    return [each if type(each) is int else to_address(each) for each in bindings]
