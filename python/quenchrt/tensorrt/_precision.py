"""The builder's flags, the layers' constraints and INT8 calibration, as a build's options."""

import traceback
from collections.abc import Iterator

from .. import _native
from .._native import Error
from ._basics import Shape
from ._callbacks import IInt8Calibrator
from ._config import IBuilderConfig
from ._enums import BuilderFlag, CalibrationAlgoType, DataType, Severity
from ._logging import Log
from ._network import ILayer, INetworkDefinition

_FLAGS = {
    DataType.HALF: BuilderFlag.FP16,
    DataType.BF16: BuilderFlag.BF16,
    DataType.INT8: BuilderFlag.INT8,
}


def choose_precisions(
    network: INetworkDefinition,
    config: IBuilderConfig,
    model: _native.Model,
    options: _native.Options,
    log: Log,
) -> None:
    """The options must have their profiles already."""
    allowed = [flag for flag in _FLAGS.values() if config.get_flag(flag)]
    if network._is_strongly_typed():
        for flag in allowed:
            log.warning(f"{flag} is ignored, as a strongly typed network keeps its own types")
        allowed = [BuilderFlag.INT8] if _native.is_quantized(model) else []
    halves = [flag.name.lower() for flag in allowed if flag is not BuilderFlag.INT8]
    options.precision = halves[0] if halves else _float32(config)

    for layer in network:
        result = next(iter(layer._output_types.values()), None)
        asked = [_constraint(layer, dtype, config, log) for dtype in (layer._precision, result)]
        output = next(filter(None, layer._outputs), None)
        if any(asked) and output is not None:
            options.set_node_precision(output._name_in_engine(), *asked)

    if BuilderFlag.INT8 in allowed:
        options.set_float_precision(options.precision)
        options.precision = "int8"
        if not _native.is_quantized(model):
            _find_scales(network, config, model, options, log)


def _float32(config: IBuilderConfig) -> str:
    return "tf32" if config.get_flag(BuilderFlag.TF32) else "fp32"


def _constraint(
    layer: ILayer, dtype: DataType | None, config: IBuilderConfig, log: Log
) -> str | None:
    if dtype is DataType.FLOAT:
        return _float32(config)
    if dtype is None or dtype in (DataType.INT32, DataType.INT64, DataType.BOOL, DataType.UINT8):
        return None  # Integers keep the model's types.
    if dtype in _FLAGS and config.get_flag(_FLAGS[dtype]):
        return _FLAGS[dtype].name.lower()
    remedy = f"Set {_FLAGS[dtype]}" if dtype in _FLAGS else "Use FLOAT, HALF, BF16 or INT8"
    message = f'layer "{layer.name}" is constrained to {dtype}, which this build lacks. {remedy}'
    if config.get_flag(BuilderFlag.OBEY_PRECISION_CONSTRAINTS):
        raise Error(message)
    log.warning(message)
    return None


def _find_scales(
    network: INetworkDefinition,
    config: IBuilderConfig,
    model: _native.Model,
    options: _native.Options,
    log: Log,
) -> None:
    ranged = [tensor for tensor in network._tensors.values() if tensor.dynamic_range]
    if config.int8_calibrator is None and not ranged:
        raise Error(
            "INT8 needs scales. Set config.int8_calibrator or the tensors' dynamic_range, "
            "or use a model with QuantizeLinear nodes"
        )
    if (calibrator := config.int8_calibrator) is not None:
        cache = calibrator.read_calibration_cache()
        if cache is None or len(cache) == 0:
            cache = _calibrate(network, config, calibrator, _native.Calibrator(model, options), log)
            calibrator.write_calibration_cache(memoryview(cache))
        options.read_calibration_cache(cache.encode() if isinstance(cache, str) else bytes(cache))
    for tensor in ranged:
        options.set_scale(tensor._name_in_engine(), tensor.get_dynamic_range() / 127)


def _calibrate(
    network: INetworkDefinition,
    config: IBuilderConfig,
    calibrator: IInt8Calibrator,
    observer: _native.Calibrator,
    log: Log,
) -> bytes:
    """Gives the calibration cache."""
    names = [tensor.name for tensor in network._inputs]
    shapes = _batch_shapes(names, config, calibrator)
    count = 0
    for addresses in _batches(calibrator, names, log):
        observer.add(addresses, shapes)
        count += 1
    if count == 0:
        raise Error("the calibrator gave neither a batch nor a cache. See its get_batch")
    log.write(Severity.INFO, f"Calibrated on {count} batches.")
    clips_nothing = calibrator.get_algorithm() is CalibrationAlgoType.MINMAX_CALIBRATION
    return observer.cache("min-max" if clips_nothing else "entropy")


def _batch_shapes(
    names: list[str], config: IBuilderConfig, calibrator: IInt8Calibrator
) -> dict[str, Shape]:
    """Those of `opt`. Scripts that set no calibration profile often give smaller batches."""
    own = config.get_calibration_profile()
    profile = own or next(iter(config._profiles), None)
    shapes = {}
    for name in names:
        if profile is not None and name in profile._shapes:
            least, opt, _ = profile._shapes[name]
            if own is None and opt:
                opt = (max(least[0], min(opt[0], calibrator.get_batch_size())), *opt[1:])
            shapes[name] = opt
    return shapes


def _batches(calibrator: IInt8Calibrator, names: list[str], log: Log) -> Iterator[list[int]]:
    while True:
        try:
            batch = calibrator.get_batch(list(names))
        except StopIteration:
            return
        except Exception:
            log.error(f"get_batch raised, which ends calibration:\n{traceback.format_exc()}")
            return
        if batch is None or len(batch) == 0:
            return
        yield [int(address) for address in batch]
