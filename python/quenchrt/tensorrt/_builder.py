"""From a network and a config to an engine."""

import json
import time
from contextlib import ExitStack

from .. import _native
from .._arguments import to_count
from .._native import Error
from ._basics import IHostMemory, Scoped
from ._callbacks import IInt8Calibrator, Phases
from ._config import IBuilderConfig, IOptimizationProfile
from ._engine import NAME_KEY, SHAPE_VALUES_KEY, ICudaEngine
from ._enums import (
    BuilderFlag,
    DeviceType,
    ProfilingVerbosity,
    Severity,
)
from ._logging import ILogger, Log
from ._network import INetworkDefinition
from ._precision import choose_precisions

_NO_REFITTING = "the engine will not be refittable"
# Flags whose promise a script may go on to rely on.
_UNKEPT = {
    BuilderFlag.REFIT: _NO_REFITTING,
    BuilderFlag.REFIT_IDENTICAL: _NO_REFITTING,
    BuilderFlag.REFIT_INDIVIDUAL: _NO_REFITTING,
    BuilderFlag.STRIP_PLAN: "the plan will hold its weights",
    BuilderFlag.WEIGHT_STREAMING: "all the weights will stay on the device",
    BuilderFlag.SAFETY_SCOPE: "the network is not checked for safety",
}


class Builder(Scoped):
    __slots__ = (
        "__weakref__",
        "_log",
        "fp16_mode",
        "int8_calibrator",
        "int8_mode",
        "max_batch_size",
        "max_threads",
        "max_workspace_size",
        "strict_type_constraints",
    )
    platform_has_fast_fp16 = True
    platform_has_fast_int8 = True
    platform_has_tf32 = True
    num_DLA_cores = 0
    max_DLA_batch_size = 0

    def __init__(self, logger: ILogger) -> None:
        self._log = Log(logger)
        self._log.introduce()
        self.reset()

    def reset(self) -> None:
        self.max_batch_size = self.max_threads = 1
        # Release 7 had these here, for build_cuda_engine.
        self.fp16_mode = self.int8_mode = self.strict_type_constraints = False
        self.int8_calibrator: IInt8Calibrator | None = None
        self.max_workspace_size = self.create_builder_config().max_workspace_size

    @property
    def logger(self) -> ILogger:
        return self._log.logger

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, self._log, int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._log)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile(self._log)

    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory | None:
        engine = self.build_engine(network, config)
        return None if engine is None else engine.serialize()

    def build_engine(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> ICudaEngine | None:
        start = time.monotonic()
        try:
            engine = ICudaEngine(_build(network, config, self._log), self._log)
        except Error as error:
            self._log.error(f"cannot build the engine: {error}")
            return None
        seconds = time.monotonic() - start
        self._log.write(Severity.INFO, f"Engine generation completed in {seconds:.3g} seconds.")
        return engine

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


def _build(network: INetworkDefinition, config: IBuilderConfig, log: Log) -> _native.Engine:
    model = network._edited_model()
    model.set_metadata(NAME_KEY, network.name)
    model.set_metadata(_native.verbosity_key, ProfilingVerbosity(config.profiling_verbosity).name)
    model.set_metadata(SHAPE_VALUES_KEY, json.dumps([each._values for each in config._profiles]))

    options = log.engine_options()
    options.effort = to_count(config.builder_optimization_level, "builder_optimization_level", 6)
    options.workspace_limit = min(config.max_workspace_size, 1 << 62)
    profiles = config._profiles or [IOptimizationProfile(log)]
    options.profiles = [_ranges(network, each, i, log) for i, each in enumerate(profiles)]
    _warn_of_unkept_promises(config, log)
    choose_precisions(network, config, model, options, log)

    cache = config.get_timing_cache()
    if config.get_flag(BuilderFlag.DISABLE_TIMING_CACHE):
        options.forgo_cache_folder()
    elif cache is not None:
        options.timing_cache = cache._native
    known = cache._native.size() if cache else 0

    with ExitStack() as stack:
        if config.progress_monitor is not None:
            options.set_progress(stack.enter_context(Phases(config.progress_monitor)).report)
        engine = _native.build_model(model, options)
    missed = cache._native.size() - known if cache else 0
    if missed and config.get_flag(BuilderFlag.ERROR_ON_TIMING_CACHE_MISS):
        raise Error(f"the timing cache lacked {missed} entries. Clear ERROR_ON_TIMING_CACHE_MISS")
    return engine


def _ranges(
    network: INetworkDefinition, profile: IOptimizationProfile, index: int, log: Log
) -> dict[str, _native.ShapeRange]:
    ranges = {}
    for tensor in network._inputs:
        shape = tensor.shape
        if tensor.name in profile._shapes:
            ranges[tensor.name] = _native.ShapeRange(*profile._shapes[tensor.name])
        elif shape.__len__() < 0 or -1 in shape:
            raise Error(
                f'input "{tensor.name}" is dynamic, {shape}, but optimization profile {index} has '
                f"no shapes for it (it has {list(profile._shapes) or 'none'}). Call "
                "profile.set_shape(name, min, opt, max) and config.add_optimization_profile"
            )
    names = [tensor.name for tensor in network._inputs]
    for name in profile._shapes | profile._values:
        if name not in names:
            log.warning(f'optimization profile {index} names "{name}", but the inputs are {names}')
    return ranges


def _warn_of_unkept_promises(config: IBuilderConfig, log: Log) -> None:
    for flag, consequence in _UNKEPT.items():
        if config.get_flag(flag):
            log.warning(f"{flag} has no effect: {consequence}")
    if config.default_device_type is DeviceType.DLA:
        log.warning("there is no DLA, so no layer will run on one")
