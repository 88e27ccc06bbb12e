"""What a build is told: flags, limits, profiles and the timing cache."""

import operator
from typing import Any

from .. import _native
from .._arguments import to_count
from ._basics import Dims, IHostMemory, Scoped, ShapeLike, bit, to_buffer, to_dims, to_shape
from ._callbacks import IInt8Calibrator, IProgressMonitor
from ._enums import (
    BuilderFlag,
    DeviceType,
    EngineCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    RuntimePlatform,
    TacticSource,
    TilingOptimizationLevel,
)
from ._layer import ILayer
from ._logging import Log
from ._release import GoneIn11


class IOptimizationProfile:
    """Names are checked when building, since scripts fill profiles before they parse."""

    __slots__ = ("__weakref__", "_log", "_native", "extra_memory_target")

    def __init__(self, log: Log) -> None:
        self._log = log
        self._native = _native.OptimizationProfile()
        self.extra_memory_target = 1.0

    def set_shape(self, input: str, min: ShapeLike, opt: ShapeLike, max: ShapeLike) -> None:
        with self._log.raising():
            self._native.set_shape(input, _native.ShapeRange(*map(to_shape, (min, opt, max))))

    def get_shape(self, input: str) -> list[Dims]:
        return [to_dims(shape) for shape in self._native.shapes(input)]

    def set_shape_input(self, input: str, min: ShapeLike, opt: ShapeLike, max: ShapeLike) -> None:
        with self._log.raising():
            self._native.set_values(input, _native.ShapeRange(*map(to_shape, (min, opt, max))))

    def get_shape_input(self, input: str) -> list[list[int]]:
        return self._native.values(input)


class ITimingCache(Scoped):
    """The tuner's choices. Each is keyed by its device, so none can be mismatched."""

    __slots__ = ("__weakref__", "_native")

    def __init__(self, native: _native.TimingCache) -> None:
        self._native = native

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._native.serialize())

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool = False) -> bool:
        self._native.merge(input_cache._native)
        return True

    def reset(self) -> bool:
        self._native = _native.TimingCache()
        return True


@GoneIn11(
    "int8_calibrator",
    "get_calibration_profile",
    "set_calibration_profile",
    "get_quantization_flag",
    "set_quantization_flag",
    "clear_quantization_flag",
)
class IBuilderConfig(Scoped):
    __slots__ = (
        "DLA_core",
        "__weakref__",
        "_calibration_profile",
        "_calibrator",
        "_device_types",
        "_log",
        "_pool_limits",
        "_preview_features",
        "_profiles",
        "_tactic_sources",
        "_timing_cache",
        "avg_timing_iterations",
        "builder_optimization_level",
        "default_device_type",
        "engine_capability",
        "flags",
        "hardware_compatibility_level",
        "l2_limit_for_tiling",
        "max_aux_streams",
        "max_num_tactics",
        "min_timing_iterations",
        "profile_stream",
        "profiling_verbosity",
        "progress_monitor",
        "quantization_flags",
        "runtime_platform",
        "tiling_optimization_level",
    )

    def __init__(self, log: Log) -> None:
        self._log = log
        self.reset()

    def reset(self) -> None:
        defaults = _native.BuilderConfig()
        self.flags = defaults.flags
        self.builder_optimization_level = defaults.optimization_level
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self.progress_monitor: IProgressMonitor | None = None
        self._calibrator: IInt8Calibrator | None = None
        self._pool_limits = dict.fromkeys(MemoryPoolType, 0)
        self.max_workspace_size = defaults.workspace_limit
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._timing_cache: ITimingCache | None = None

        # These steer what Quench does not have.
        self.DLA_core = -1
        self.default_device_type = DeviceType.GPU
        self.engine_capability = EngineCapability.STANDARD
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self.tiling_optimization_level = TilingOptimizationLevel.NONE
        self.avg_timing_iterations = self.min_timing_iterations = 1
        self.max_aux_streams = self.max_num_tactics = self.l2_limit_for_tiling = -1
        self.profile_stream = self.quantization_flags = 0
        self.runtime_platform = RuntimePlatform.SAME_AS_BUILD
        self._device_types: dict[ILayer, DeviceType] = {}
        self._tactic_sources = sum(map(bit, TacticSource))
        self._preview_features: dict[PreviewFeature, bool] = {}

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags & bit(flag))

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= bit(flag)

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~bit(flag)

    @property
    def int8_calibrator(self) -> IInt8Calibrator | None:
        return self._calibrator

    @int8_calibrator.setter
    def int8_calibrator(self, calibrator: IInt8Calibrator | None) -> None:
        self._calibrator = calibrator

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._pool_limits[MemoryPoolType(pool)]

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        if pool_size < 0:
            raise ValueError(f"the limit of {pool} is {pool_size}, but must be a number of bytes")
        self._pool_limits[MemoryPoolType(pool)] = int(pool_size)

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        """Gives its index. It may still be filled afterwards."""
        if not isinstance(profile, IOptimizationProfile):
            self._log.error(f"expected a profile from create_optimization_profile, not {profile!r}")
            return -1
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        content = to_buffer(serialized_timing_cache, "a timing cache")
        return ITimingCache(_native.create_timing_cache(content, self._log.write))

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        """Builds consult it, and add to it."""
        if not isinstance(cache, ITimingCache):
            return self._log.error(f"expected a cache from create_timing_cache, not {cache!r}")
        self._timing_cache = cache
        return True

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._tactic_sources = operator.index(tactic_sources)
        return True

    def get_preview_feature(self, feature: PreviewFeature) -> bool:
        return self._preview_features.get(feature, False)

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        self._preview_features[feature] = enable

    def get_quantization_flag(self, flag: QuantizationFlag) -> bool:
        return bool(self.quantization_flags & bit(flag))

    def set_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags |= bit(flag)

    def clear_quantization_flag(self, flag: QuantizationFlag) -> None:
        self.quantization_flags &= ~bit(flag)

    def get_device_type(self, layer: ILayer) -> DeviceType:
        return self._device_types.get(layer, self.default_device_type)

    def set_device_type(self, layer: ILayer, device_type: DeviceType) -> None:
        self._device_types[layer] = DeviceType(device_type)

    def is_device_type_set(self, layer: ILayer) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: ILayer) -> None:
        self._device_types.pop(layer, None)

    def can_run_on_DLA(self, layer: ILayer) -> bool:
        return False

    def _to_native(self) -> _native.BuilderConfig:
        config = _native.BuilderConfig()
        config.flags = int(self.flags) % 2**64
        level = self.builder_optimization_level
        config.optimization_level = to_count(level, "builder_optimization_level", 6)
        config.workspace_limit = min(self.max_workspace_size, 2**64 - 1)
        config.prefers_dla = DeviceType.DLA in (
            self.default_device_type,
            *self._device_types.values(),
        )
        config.set_verbosity(int(ProfilingVerbosity(self.profiling_verbosity)))
        config.profiles = [profile._native for profile in self._profiles]
        if self._calibration_profile is not None:
            config.calibration_profile = self._calibration_profile._native
        if self._timing_cache is not None:
            config.timing_cache = self._timing_cache._native
        return config
