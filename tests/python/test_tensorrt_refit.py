"""TensorRT's Refitter, and stripped plans."""

import numpy as np
import pytest
import torch
from tensorrt_script import Script, run

from quenchrt import tensorrt as trt

pytestmark = pytest.mark.usefixtures("auto_device")

GRAPH = """(float[4,32] x) => (float[4,16] y) {
    p = MatMul(x, w)
    s = Add(p, b)
    y = Mul(s, k)
}"""


def normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X = normal(9, 4, 32)


def weights(seed):
    return {"w": normal(seed, 32, 16), "b": normal(seed, 16), "k": np.array(2, np.float32)}


def assert_computes(context, device, w, b, k):
    np.testing.assert_allclose(run(context, device, x=X)["y"], (X @ w + b) * k, 1e-4, 1e-4)


def script_with(path, *flags):
    script = Script(path)
    script.config.builder_optimization_level = 0
    for flag in flags:
        script.config.set_flag(flag)
    return script


def test_named_weights_reach_a_live_context(write_model, device):
    script = script_with(write_model(GRAPH, **weights(0)), trt.BuilderFlag.REFIT)
    engine = script.engine()
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, script.logger)
    assert_computes(context, device, **weights(0))
    assert engine.refittable
    assert refitter.get_all_weights() == ["w", "b", "k"]
    prototype = refitter.get_weights_prototype("w")
    assert (prototype.dtype, prototype.size) == (trt.float32, 512)

    w = torch.tensor(weights(1)["w"], device=device)
    given = trt.Weights(trt.float32, w.data_ptr(), w.numel())
    assert refitter.set_named_weights("w", given, trt.TensorLocation.DEVICE)
    assert refitter.get_weights_location("w") == trt.TensorLocation.DEVICE
    assert refitter.get_missing_weights() == []
    assert refitter.refit_cuda_engine_async(0)
    assert_computes(context, device, **weights(0) | {"w": weights(1)["w"]})

    assert refitter.unset_named_weights("w")
    assert not refitter.unset_named_weights("w")
    assert refitter.set_named_weights("b", weights(1)["b"])
    assert refitter.set_weights("k", trt.WeightsRole.CONSTANT, np.float32(3))
    assert refitter.refit_cuda_engine()
    again = trt.Runtime(script.logger).deserialize_cuda_engine(engine.serialize())
    for each in context, again.create_execution_context():
        assert_computes(each, device, **weights(1) | {"k": 3})
    assert not script.logger.take()


def test_wrong_weights_are_logged_and_refused(write_model):
    script = script_with(write_model(GRAPH, **weights(0)), trt.BuilderFlag.REFIT)
    refitter = trt.Refitter(script.engine(), script.logger)
    for name, given, message in [
        ("absent", normal(0, 16), 'no weights named "absent"'),
        ("b", normal(0, 15), "16 values"),
        ("b", normal(0, 16).astype(np.float16), "DataType.HALF"),
        ("b", trt.Weights(trt.float32, 0, 16), "null"),
    ]:
        assert not refitter.set_named_weights(name, given)
        assert message in script.logger.take()
    assert refitter.get_weights_prototype("absent").size == -1


def test_added_layers_have_weights_by_name_and_by_role(device):
    script = script_with(None, trt.BuilderFlag.REFIT)
    network, kernel, constant = script.network, normal(0, 4, 3, 1, 1), normal(0, 1, 4, 1, 1)
    x = network.add_input("x", trt.float32, (1, 3, 2, 2))
    conv = network.add_convolution_nd(x, 4, (1, 1), kernel, normal(0, 4))
    scale = network.add_scale(conv.get_output(0), trt.ScaleMode.CHANNEL, normal(1, 4), normal(2, 4))
    offset = network.add_constant((1, 4, 1, 1), constant)
    conv.name, scale.name, offset.name = "conv", "scale", "offset"
    sum = trt.ElementWiseOperation.SUM
    y = network.add_elementwise(scale.get_output(0), offset.get_output(0), sum).get_output(0)
    y.name = "y"
    network.mark_output(y)
    assert network.set_weights_name(kernel, "filters")
    assert not network.set_weights_name(constant, "filters")

    engine = script.engine()
    refitter, role = trt.Refitter(engine, script.logger), trt.WeightsRole
    names = ["filters", "conv BIAS", "scale SHIFT", "scale SCALE", "offset CONSTANT"]
    assert refitter.get_all_weights() == names
    layers, roles = refitter.get_all()
    assert layers == ["conv", "conv", "scale", "scale", "offset"]
    assert roles == [role.KERNEL, role.BIAS, role.SHIFT, role.SCALE, role.CONSTANT]
    new = [normal(3, 4, 3), *(normal(seed, 4) for seed in range(4, 8))]
    assert all(map(refitter.set_weights, layers, roles, new))
    assert refitter.refit_cuda_engine()
    w, bias, shift, factor, offset = new
    image = normal(0, 1, 3, 2, 2)
    expected = (image.transpose(0, 2, 3, 1) @ w.T + bias) * factor + shift + offset
    got = run(engine.create_execution_context(), device, x=image)["y"]
    np.testing.assert_allclose(got.transpose(0, 2, 3, 1), expected, 1e-4, 1e-4)


def test_a_stripped_plan_runs_once_it_is_refitted(write_model, device):
    path = write_model(GRAPH, **weights(0))
    script = script_with(path, trt.BuilderFlag.STRIP_PLAN, trt.BuilderFlag.REFIT_IDENTICAL)
    plan, runtime = script.plan(), trt.Runtime(script.logger)
    assert weights(0)["w"].tobytes()[:64] not in bytes(plan)
    engine = runtime.deserialize_cuda_engine(plan)
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, script.logger)
    assert refitter.get_missing_weights() == ["w", "b"]
    assert engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) == 33 * 16 * 4
    with pytest.raises(AssertionError):
        run(context, device, x=X)
    assert "Refit it" in script.logger.take()
    assert refitter.set_named_weights("b", weights(0)["b"])
    assert not refitter.refit_cuda_engine()
    assert '"w"' in script.logger.take()

    from_onnx = trt.OnnxParserRefitter(refitter, script.logger)
    assert not from_onnx.refit_from_bytes(b"no model")
    assert from_onnx.get_error(0).code() == trt.ErrorCode.MODEL_DESERIALIZE_FAILED
    assert from_onnx.refit_from_file(str(path))
    assert refitter.refit_cuda_engine()
    assert_computes(context, device, **weights(0))

    config = engine.create_serialization_config()
    assert weights(0)["w"].tobytes()[:64] not in bytes(engine.serialize_with_config(config))
    config.clear_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    whole = runtime.deserialize_cuda_engine(engine.serialize_with_config(config))
    assert_computes(whole.create_execution_context(), device, **weights(0))


def test_only_marked_weights_are_stripped(write_model):
    flags = trt.BuilderFlag.STRIP_PLAN, trt.BuilderFlag.REFIT_INDIVIDUAL
    script = script_with(write_model(GRAPH, **weights(0)), *flags)
    assert script.network.mark_weights_refittable("w")
    assert not script.network.mark_weights_refittable("absent")
    assert script.network.are_weights_marked_refittable("w")
    engine = script.engine()
    refitter = trt.Refitter(engine, script.logger)
    assert refitter.get_all_weights() == refitter.get_missing_weights() == ["w"]
    assert refitter.set_named_weights("w", weights(1)["w"])
    assert refitter.refit_cuda_engine()
    expected = weights(0) | {"w": weights(1)["w"]}
    assert_computes(engine.create_execution_context(), "cpu", **expected)
    assert engine.streamable_weights_size == engine.get_weight_streaming_automatic_budget() == 0
