"""Execution contexts. Scripts call these on every run, so what has not changed costs little."""

import ctypes
import math
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _native
from .._native import Error
from ._basics import Dims, Scoped, Shape, ShapeLike, is_within, to_address, to_dims, to_shape
from ._callbacks import IOutputAllocator, IProfiler
from ._enums import DataType
from ._tensors import Tensor

if TYPE_CHECKING:
    from ._engine import Binding, ICudaEngine

ALIGNMENT = 256
_DEFAULT_STREAM = 0


class IExecutionContext(Scoped):
    __slots__ = (
        "__weakref__",
        "_addresses",
        "_allocators",
        "_engine",
        "_given_values",
        "_layer_times",
        "_log",
        "_memory",
        "_memory_needed",
        "_native",
        "_output_shapes",
        "_profile",
        "_shape_inputs",
        "_shapes",
        "_uses_data",
        "_values",
        "debug_sync",
        "enqueue_emits_profile",
        "name",
        "nvtx_verbosity",
        "persistent_cache_limit",
        "profiler",
    )

    def __init__(self, engine: "ICudaEngine") -> None:
        self._engine, self._log = engine, engine._log
        self._native = _native.Context(engine._native, self._log.error)
        tensors = engine._tensors
        self._profile = 0
        self._shapes = [x.first_shape(0) for x in tensors if x.is_input]
        self._shape_inputs = [x for x in tensors if x.is_shape_input]
        self._given_values: dict[int, Shape] = {}  # By set_shape_input, rather than by address.
        self._values: dict[int, Shape] = {}
        self._output_shapes: list[list[int]] | None = None  # None if stale.
        self._addresses = [0] * len(tensors)
        self._allocators: dict[int, IOutputAllocator] = {}
        self._uses_data = any(y.depends_on_data for y in tensors)
        self._memory = 0
        self._memory_needed: int | None = None
        self._layer_times: list[tuple[str, float]] = []
        self.profiler: IProfiler | None = None
        self.enqueue_emits_profile = True
        self.debug_sync = False
        self.name = ""
        self.nvtx_verbosity = engine.profiling_verbosity
        self.persistent_cache_limit = 0

    @property
    def engine(self) -> "ICudaEngine":
        return self._engine

    # Profiles

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self.set_optimization_profile_async(profile_index, _DEFAULT_STREAM)

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        """Shapes that the new profile does not allow must be set again."""
        if not self._engine._has_profile(profile_index):
            raise RuntimeError(f"the engine has no optimization profile {profile_index}")
        if profile_index != self._profile:
            self._profile, self._output_shapes = profile_index, None
            for tensor, shape in zip(self._engine._tensors, self._shapes, strict=False):
                if shape is None or not self._allows(tensor, shape):
                    self._shapes[tensor.index] = tensor.first_shape(profile_index)
        return True

    # Shapes

    def set_input_shape(self, name: str, shape: ShapeLike) -> bool:
        return self._set_shape(self._engine._input_named(name), shape)

    def get_tensor_shape(self, name: str) -> Dims:
        """Has -1 where a size depends on data, or on an input whose shape is not yet set."""
        return self._shape_of(self._engine._named(name))

    def get_tensor_strides(self, name: str) -> Dims:
        return _strides(self.get_tensor_shape(name))

    def get_max_output_size(self, name: str) -> int:
        """In bytes, at the present input shapes. -1 if it is not known."""
        tensor = self._engine._named(name)
        if tensor is None or tensor.is_input or self._missing():
            return -1
        try:
            self._resolve()
        except Error as error:
            self._log.error(error)
            return -1
        shape = self._native.largest_output_shape(tensor.index - len(self._shapes))
        return -1 if -1 in shape else _byte_size(tensor, shape)

    def infer_shapes(self) -> list[str]:
        """Gives the inputs that are still to be set."""
        missing = self._missing()
        if not missing:
            try:
                self._resolve()
            except Error as error:
                self._log.error(error)
                raise RuntimeError(str(error)) from None
        return missing

    @property
    def all_binding_shapes_specified(self) -> bool:
        return None not in self._shapes

    @property
    def all_shape_inputs_specified(self) -> bool:
        return all(map(self._has_values, self._shape_inputs))

    def set_binding_shape(self, binding: "Binding", shape: ShapeLike) -> bool:
        tensor = self._engine._bound(binding)
        return tensor is not None and self.set_input_shape(tensor.name, shape)

    def get_binding_shape(self, binding: "Binding") -> Dims:
        return self._shape_of(self._engine._bound(binding))

    def get_strides(self, binding: "Binding") -> Dims:
        return _strides(self.get_binding_shape(binding))

    def set_shape_input(self, binding: "Binding", shape: ShapeLike) -> bool:
        tensor = self._engine._bound(binding)
        if tensor is None or not tensor.is_shape_input:
            return self._log.error(f"binding {binding} is no shape input. Use set_binding_shape")
        self._given_values[tensor.index] = to_shape(shape)
        return True

    # Memory

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        tensor = self._engine._named(name)
        if tensor is None:
            return False
        self._addresses[tensor.index] = memory if type(memory) is int else to_address(memory)
        return True

    def get_tensor_address(self, name: str) -> int:
        tensor = self._engine._named(name)
        return self._addresses[tensor.index] if tensor else 0

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        tensor = self._engine._named(name)
        if tensor is None or tensor.is_input:
            return self._log.error(f"only an output can have an allocator, and {name!r} is none")
        if output_allocator is None:
            self._allocators.pop(tensor.index, None)
        else:
            self._allocators[tensor.index] = output_allocator
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        tensor = self._engine._named(name)
        return self._allocators.get(tensor.index) if tensor else None

    def set_device_memory(self, memory: Any, size: int) -> None:
        """Lends memory for intermediate values. A run that needs more uses the context's own."""
        self._memory = to_address(memory)
        self._native.lend_memory(self._memory, size)

    @property
    def device_memory(self) -> int:
        return self._memory

    @device_memory.setter
    def device_memory(self, memory: Any) -> None:
        # It comes with no size, so count on no more than any that the script can have been told.
        size = self._engine.get_device_memory_size_for_profile(self._profile)
        self.set_device_memory(memory, min(size, self._memory_needed or size))

    def update_device_memory_size_for_shapes(self) -> int:
        try:
            self._resolve()
            self._memory_needed = self._native.arena_bytes() + ALIGNMENT
        except Error as error:
            self._log.error(error)
            return 0
        return self._memory_needed

    # Running

    def execute_async_v3(self, stream_handle: Any) -> bool:
        return self._run(self._addresses, stream_handle, False)

    def execute_v2(self, bindings: Iterable[Any]) -> bool:
        """Follows the caller's work on the default stream, and waits."""
        return self._run_bindings(bindings, _DEFAULT_STREAM, True)

    def execute_async_v2(
        self, bindings: Iterable[Any], stream_handle: Any, input_consumed: None = None
    ) -> bool:
        if input_consumed is not None:
            return self._log.error("input_consumed is not supported. Record the event afterwards")
        return self._run_bindings(bindings, stream_handle, False)

    def execute(self, batch_size: int = 1, bindings: Iterable[Any] = ()) -> bool:
        """The batch size is that of the input shapes, as with any network from ONNX."""
        return self.execute_v2(bindings)

    def execute_async(
        self,
        batch_size: int = 1,
        bindings: Iterable[Any] = (),
        stream_handle: Any = _DEFAULT_STREAM,
        input_consumed: None = None,
    ) -> bool:
        return self.execute_async_v2(bindings, stream_handle, input_consumed)

    def report_to_profiler(self) -> bool:
        if self.profiler is None:
            return self._log.error("the context has no profiler. Set context.profiler, then run")
        for name, milliseconds in self._layer_times:
            self.profiler.report_layer_time(name, milliseconds)
        return True

    def _run_bindings(self, bindings: Iterable[Any], stream: Any, wait: bool) -> bool:
        addresses = [each if type(each) is int else to_address(each) for each in bindings]
        count = len(self._addresses)
        if len(addresses) > count:  # Release 8 has a set for each profile.
            addresses = addresses[self._profile * count :][:count]
        if len(addresses) != count:
            names = list(self._engine._by_name)
            return self._log.error(f"{len(addresses)} bindings are given for {count}: {names}")
        self._addresses = addresses
        return self._run(addresses, stream, wait)

    def _run(self, addresses: list[int], stream: Any, wait: bool) -> bool:
        if type(stream) is not int:
            stream = to_address(stream)
        try:
            if self._output_shapes is None or self._shape_inputs:
                self._resolve()
            if self.profiler is None:
                asks = self._allocators or self._uses_data
                allocate = partial(self._allocate, stream) if asks else None
                self._native.enqueue(addresses, allocate, stream, wait or self.debug_sync)
                return True
            allocate = partial(self._allocate, stream)
            self._layer_times = self._native.time_layers(addresses, allocate, stream)
        except Error as error:
            hint = ". Give it with set_tensor_address" if str(error).endswith("is null") else ""
            return self._log.error(f"cannot run the engine: {error}{hint}")
        return self.report_to_profiler() if wait or self.enqueue_emits_profile else True

    def _allocate(self, stream: int, output: int, shape: list[int]) -> int:
        tensor = self._engine._tensors[len(self._shapes) + output]
        address, allocator = self._addresses[tensor.index], self._allocators.get(tensor.index)
        if allocator is None:
            return address
        size = max(_byte_size(tensor, shape), 1)
        try:
            given = allocator.reallocate_output_async(tensor.name, address, size, ALIGNMENT, stream)
            allocator.notify_shape(tensor.name, to_dims(shape))
        except Exception as error:
            raise Error(f'the allocator of output "{tensor.name}" raised {error!r}') from error
        if not (address := to_address(given)):
            raise Error(f'the allocator of output "{tensor.name}" gave no memory for {size} bytes')
        return address

    # From input shapes to output shapes

    def _allows(self, tensor: Tensor, shape: Shape) -> bool:
        if bounds := tensor.bounds[self._profile]:
            return is_within(shape, bounds[0], bounds[2])
        return len(shape) == len(tensor.shape) and all(
            size == fixed or fixed < 0 <= size
            for size, fixed in zip(shape, tensor.shape, strict=True)
        )

    def _set_shape(self, tensor: Tensor | None, shape: ShapeLike) -> bool:
        if tensor is None:
            return False
        sizes = to_shape(shape)
        if sizes == self._shapes[tensor.index]:
            return True
        if self._allows(tensor, sizes):
            self._shapes[tensor.index], self._output_shapes = sizes, None
            return True
        problem = f'input "{tensor.name}" is given the shape {sizes}, but'
        if bounds := tensor.bounds[self._profile]:
            return self._log.error(
                f"{problem} optimization profile {self._profile} allows {bounds[0]} to "
                f"{bounds[2]}. Choose another profile, or build the engine with a wider one"
            )
        return self._log.error(f"{problem} the engine takes {tensor.shape}. Resize the input")

    def _shape_of(self, tensor: Tensor | None) -> Dims:
        if tensor is None:
            return to_dims(None)
        if tensor.is_input:
            return to_dims(self._shapes[tensor.index] or tensor.shape)
        if None in self._shapes or (self._shape_inputs and self._missing()):
            return to_dims(tensor.shape)
        try:
            return to_dims(self._resolve()[tensor.index - len(self._shapes)])
        except Error as error:
            self._log.error(error)
            return to_dims(None)

    def _has_values(self, tensor: Tensor) -> bool:
        return tensor.index in self._given_values or self._addresses[tensor.index] != 0

    def _missing(self) -> list[str]:
        return [
            tensor.name
            for tensor, shape in zip(self._engine._tensors, self._shapes, strict=False)
            if shape is None or (tensor.is_shape_input and not self._has_values(tensor))
        ]

    def _values_of(self, tensor: Tensor) -> Shape:
        """A shape input lies in host memory, which may have changed since its address was given."""
        if tensor.index in self._given_values:
            return self._given_values[tensor.index]
        if not self._has_values(tensor):
            raise Error(f'"{tensor.name}" is a shape input. Give set_tensor_address host memory')
        element: Any = ctypes.c_int64 if tensor.dtype is DataType.INT64 else ctypes.c_int32
        array = element * math.prod(self._shapes[tensor.index] or ())
        return tuple(array.from_address(self._addresses[tensor.index]))

    def _resolve(self) -> list[list[int]]:
        if None in self._shapes:
            tensor = self._engine._tensors[self._shapes.index(None)]
            raise Error(f'input "{tensor.name}" is dynamic, {tensor.shape}. Call set_input_shape')
        values = {x.index: self._values_of(x) for x in self._shape_inputs}
        if self._output_shapes is None or values != self._values:
            self._output_shapes, self._values = None, values
            profile = self._profile if self._engine._tuned else None
            shapes = [shape or () for shape in self._shapes]
            self._output_shapes = self._native.set_shapes(profile, shapes, values)
        return self._output_shapes


def _byte_size(tensor: Tensor, shape: Iterable[int]) -> int:
    return math.prod(shape) * int(tensor.dtype.itemsize)


def _strides(shape: Dims) -> Dims:
    if shape.__len__() < 0 or -1 in shape:
        return to_dims(None)
    return to_dims(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
