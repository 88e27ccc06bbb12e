"""Loops and conditionals. A body is the layers that depend on the boundary's entrances."""

from typing import TYPE_CHECKING

from ._enums import LayerType
from ._layer import ILayer, flag, integer, member
from ._layer_enums import LoopOutput, TripLimit
from ._tensor import ITensor

if TYPE_CHECKING:
    from ._network import INetworkDefinition


class _Construct:
    __slots__ = ("_id", "_network")

    def __init__(self, network: "INetworkDefinition", id: int) -> None:
        self._network, self._id = network, id

    @property
    def name(self) -> str:
        return self._network._native.construct(self._id).name

    @name.setter
    def name(self, name: str) -> None:
        self._network._native.construct(self._id).name = name

    def __eq__(self, other: object) -> bool:
        place = self._network, self._id
        return isinstance(other, _Construct) and (other._network, other._id) == place

    def __hash__(self) -> int:
        return hash(self._id)


class ILoopBoundaryLayer(ILayer):
    __slots__ = ()

    @property
    def loop(self) -> "ILoop | None":
        id = self._native.construct
        return None if id is None else ILoop(self._network, id)


class ITripLimitLayer(ILoopBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.TRIP_LIMIT
    kind = member("operation", TripLimit)


class IRecurrenceLayer(ILoopBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.RECURRENCE


class IIteratorLayer(ILoopBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.ITERATOR
    axis = integer("axis")
    reverse = flag("reverse")


class ILoopOutputLayer(ILoopBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.LOOP_OUTPUT
    kind = member("operation", LoopOutput)
    axis = integer("axis")


class ILoop(_Construct):
    __slots__ = ()

    def add_trip_limit(self, tensor: ITensor, kind: TripLimit) -> ITripLimitLayer | None:
        return self._network._add(ITripLimitLayer, [tensor], self._id, kind=kind)

    def add_recurrence(self, initial_value: ITensor) -> IRecurrenceLayer | None:
        return self._network._add(IRecurrenceLayer, [initial_value], self._id)

    def add_iterator(
        self, tensor: ITensor, axis: int = 0, reverse: bool = False
    ) -> IIteratorLayer | None:
        return self._network._add(IIteratorLayer, [tensor], self._id, axis=axis, reverse=reverse)

    def add_loop_output(
        self, tensor: ITensor, kind: LoopOutput, axis: int = 0
    ) -> ILoopOutputLayer | None:
        return self._network._add(ILoopOutputLayer, [tensor], self._id, kind=kind, axis=axis)


class IIfConditionalBoundaryLayer(ILayer):
    __slots__ = ()

    @property
    def conditional(self) -> "IIfConditional | None":
        id = self._native.construct
        return None if id is None else IIfConditional(self._network, id)


class IConditionLayer(IIfConditionalBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.CONDITION


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.CONDITIONAL_INPUT


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer):
    __slots__ = ()
    _TYPE = LayerType.CONDITIONAL_OUTPUT


class IIfConditional(_Construct):
    __slots__ = ()

    def set_condition(self, condition: ITensor) -> IConditionLayer | None:
        return self._network._add(IConditionLayer, [condition], self._id)

    def add_input(self, input: ITensor) -> IIfConditionalInputLayer | None:
        return self._network._add(IIfConditionalInputLayer, [input], self._id)

    def add_output(
        self, true_subgraph_output: ITensor, false_subgraph_output: ITensor
    ) -> IIfConditionalOutputLayer | None:
        sides = [true_subgraph_output, false_subgraph_output]
        return self._network._add(IIfConditionalOutputLayer, sides, self._id)
