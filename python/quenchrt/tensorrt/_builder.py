"""From a network and a config to an engine."""

from .. import _native
from .._native import Error
from ._basics import IHostMemory, Scoped
from ._callbacks import (
    CalibratorAdapter,
    GpuAllocatorAdapter,
    IGpuAllocator,
    IInt8Calibrator,
    IStreamWriter,
)
from ._config import IBuilderConfig, IOptimizationProfile
from ._engine import ICudaEngine
from ._enums import BuilderFlag
from ._logging import ErrorRecorder, ILogger, Log
from ._network import INetworkDefinition
from ._release import GoneIn11


@GoneIn11(
    "platform_has_fast_fp16", "platform_has_fast_int8", "platform_has_tf32", "build_cuda_engine"
)
class Builder(Scoped):
    __slots__ = (
        "__weakref__",
        "_log",
        "fp16_mode",
        "gpu_allocator",
        "int8_calibrator",
        "int8_mode",
        "max_batch_size",
        "max_threads",
        "max_workspace_size",
        "strict_type_constraints",
    )
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = True
    num_DLA_cores = 0
    max_DLA_batch_size = 0
    error_recorder = ErrorRecorder()

    def __init__(self, logger: ILogger) -> None:
        self._log = Log(logger)
        self._log.introduce()
        self.reset()

    def reset(self) -> None:
        self.max_batch_size = self.max_threads = 1
        self.gpu_allocator: IGpuAllocator | None = None
        # Release 7 had these here, for build_cuda_engine.
        self.fp16_mode = self.int8_mode = self.strict_type_constraints = False
        self.int8_calibrator: IInt8Calibrator | None = None
        self.max_workspace_size = self.create_builder_config().max_workspace_size

    @property
    def logger(self) -> ILogger:
        return self._log.logger

    @property
    def platform_has_tf32(self) -> bool:
        return _native.platform_has_tf32()

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, self._log.inherited(), int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._log)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile(self._log)

    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory | None:
        engine = self.build_engine(network, config)
        return None if engine is None else engine.serialize()

    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        plan = self.build_serialized_network(network, config)
        if plan is None:
            return False
        taken = writer.write(bytes(plan))
        return taken == len(plan) or self._log.error(
            f"the writer took {taken} of the plan's {len(plan)} bytes"
        )

    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> bool:
        """Whether it has no fault that shows without building it."""
        with self._log.catching():
            _native.check_network(network._native)
            return True
        return False

    def build_engine(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine | None:
        log, calibrator = self._log.inherited(), config._calibrator
        settings = config._to_native()
        settings.max_batch_size = self.max_batch_size
        adapter = None if calibrator is None else CalibratorAdapter(calibrator, log)
        allocator = GpuAllocatorAdapter.of(self.gpu_allocator)
        try:
            engine = _native.build_network(
                network._native, settings, log.write, adapter, config.progress_monitor, allocator
            )
        except Error as error:
            log.error(f"cannot build the engine: {error}")
            return None
        return ICudaEngine(engine, log)

    build_engine_with_config = build_engine

    def build_cuda_engine(self, network: INetworkDefinition) -> ICudaEngine | None:
        config = self.create_builder_config()
        config.max_workspace_size = self.max_workspace_size
        config.int8_calibrator = self.int8_calibrator
        if self.fp16_mode:
            config.set_flag(BuilderFlag.FP16)
        if self.int8_mode:
            config.set_flag(BuilderFlag.INT8)
        return self.build_engine(network, config)
