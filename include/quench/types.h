#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace quench {

/// Every refusal and failure. The message names the cause and, where there is one, the remedy.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Element types, numbered as in ONNX. The 4-bit ones are packed two to a byte, low half first.
enum class DType : std::uint8_t {
  f32 = 1,
  u8 = 2,
  i8 = 3,
  u16 = 4,
  i16 = 5,
  i32 = 6,
  i64 = 7,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  u32 = 12,
  u64 = 13,
  bf16 = 16,
  f8e4m3fn = 17,
  f8e4m3fnuz = 18,
  f8e5m2 = 19,
  f8e5m2fnuz = 20,
  u4 = 21,
  i4 = 22,
  f4e2m1 = 23,
  f8e8m0 = 24,
};

/// How float32 tensors are stored and multiplied. Other arithmetic is always float32.
enum class Precision : std::uint8_t { fp32, tf32, fp16, bf16, int8, fp8 };

enum class Severity : std::uint8_t { error, warning, info, verbose };

/// The size of each axis of a tensor.
using Dims = std::vector<int64_t>;

/// A CUstream on a GPU, where null is the legacy default stream. Ignored on the CPU.
using Stream = void*;

}  // namespace quench
