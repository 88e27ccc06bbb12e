"""Builds and runs a model with an IGpuAllocator, on a GPU or the null driver. Prints what that saw.

Argument: a model of one input and one output, both [n, 32].
"""

import ctypes
import gc
import json
import sys

from quenchrt import tensorrt as trt

driver = ctypes.CDLL("libcuda.so.1")


class Pool(trt.IGpuAllocator):
    def __init__(self):
        self.held, self.refuses = {}, False

    def allocate(self, size, alignment, flags):
        if self.refuses:
            return None
        address = ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        self.held[address.value] = size
        return address.value

    def deallocate(self, memory):
        del self.held[memory]
        return driver.cuMemFree_v2(ctypes.c_uint64(memory)) == 0

    def bytes(self):
        gc.collect()
        return sum(self.held.values())


def build(logger, pool):
    builder = trt.Builder(logger)
    builder.gpu_allocator = pool
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse_from_file(sys.argv[1])
    profile = builder.create_optimization_profile()
    profile.set_shape(network.get_input(0).name, (1, 32), (8, 32), (64, 32))
    config.add_optimization_profile(profile)
    config.builder_optimization_level = 0
    return builder.build_engine(network, config)


logger, pool, seen = trt.Logger(), Pool(), {}
engine = build(logger, pool)
plan, seen["built"] = engine.serialize(), pool.bytes()
runtime = trt.Runtime(logger)
runtime.gpu_allocator = pool
del engine
engine = runtime.deserialize_cuda_engine(plan)
seen["loaded"] = pool.bytes()

context, handle = engine.create_execution_context(), ctypes.c_void_p()
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) == 0
assert driver.cuCtxPushCurrent_v2(handle) == 0
tensors = Pool()
context.set_input_shape(engine.get_tensor_name(0), (64, 32))
assert context.execute_v2([tensors.allocate(64 * 32 * 4, 256, 0) for _ in range(2)])
seen["run"] = pool.bytes()
del engine, context
seen["afterwards"] = pool.bytes()

pool.refuses = True
assert runtime.deserialize_cuda_engine(plan) is None
print(json.dumps(seen))
