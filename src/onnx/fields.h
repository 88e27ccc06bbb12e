#pragma once

#include <cstdint>

/// The field numbers of the messages in onnx.proto that Quench reads or writes.
namespace quench::onnx::field {

// clang-format off
namespace model {
enum : uint8_t { ir_version = 1, producer = 2, graph = 7, opset = 8, metadata = 14, function = 25 };
}
namespace opset {
enum : uint8_t { domain = 1, version = 2 };
}
namespace entry {
enum : uint8_t { key = 1, value = 2 };
}
namespace function {
enum : uint8_t { name = 1, input = 4, output = 5, node = 7, opset = 9, domain = 10, defaults = 11,
                 overload = 13 };
}
namespace graph {
enum : uint8_t { node = 1, name = 2, initializer = 5, input = 11, output = 12,
                 sparse_initializer = 15 };
}
namespace node {
enum : uint8_t { input = 1, output = 2, name = 3, op_type = 4, attribute = 5, domain = 7,
                 overload = 8 };
}
namespace attribute {
enum : uint8_t { name = 1, real = 2, integer = 3, string = 4, tensor = 5, graph = 6, reals = 7,
                 integers = 8, strings = 9, tensors = 10, graphs = 11, type = 20, reference = 21,
                 sparse_tensor = 22 };
}
namespace value_info {
enum : uint8_t { name = 1, type = 2 };
}
namespace type {
enum : uint8_t { tensor = 1, sequence = 4, map = 5, sparse_tensor = 8, optional = 9 };
}
namespace tensor_type {
enum : uint8_t { dtype = 1, shape = 2 };
}
namespace shape {
enum : uint8_t { dimension = 1 };
}
namespace dimension {
enum : uint8_t { size = 1, name = 2 };
}
namespace tensor {
enum : uint8_t { dims = 1, dtype = 2, floats = 4, int32s = 5, int64s = 7, name = 8, raw = 9,
                 doubles = 10, uint64s = 11, external = 13, location = 14 };
}
namespace sparse_tensor {
enum : uint8_t { values = 1, indices = 2, dims = 3 };
}
// clang-format on

}  // namespace quench::onnx::field
