"""What an engine is told when it makes a context or a plan."""

from ._basics import Scoped, bit
from ._enums import ExecutionContextAllocationStrategy, SerializationFlag


class IRuntimeConfig(Scoped):
    __slots__ = ("__weakref__", "_strategy")

    def __init__(self, strategy: ExecutionContextAllocationStrategy) -> None:
        self._strategy = strategy

    def get_execution_context_allocation_strategy(self) -> ExecutionContextAllocationStrategy:
        return self._strategy

    def set_execution_context_allocation_strategy(
        self,
        strategy: ExecutionContextAllocationStrategy = ExecutionContextAllocationStrategy.STATIC,
    ) -> None:
        self._strategy = ExecutionContextAllocationStrategy(strategy)


class ISerializationConfig(Scoped):
    __slots__ = ("__weakref__", "flags")

    def __init__(self) -> None:
        self.flags = 0

    def get_flag(self, flag: SerializationFlag) -> bool:
        return bool(self.flags & bit(flag))

    def set_flag(self, flag: SerializationFlag) -> bool:
        self.flags |= bit(flag)
        return True

    def clear_flag(self, flag: SerializationFlag) -> bool:
        self.flags &= ~bit(flag)
        return True
