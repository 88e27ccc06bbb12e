#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "base/tensor.h"

namespace quench::testing {

/// Seeded choices that are the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int below(int64_t count) { return static_cast<int>(engine_() % static_cast<uint64_t>(count)); }
  int between(int64_t low, int64_t high) { return static_cast<int>(low + below(high - low + 1)); }
  bool one_in(int count) { return below(count) == 0; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int64_t>(choices.size()))];
  }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[below(static_cast<int64_t>(choices.size()))];
  }

  /// Floats are multiples of `scale` / 64 up to twice `scale`, which every float type holds exactly
  /// if that is a power of two. Integers run from -4 (0 if unsigned) to 11.
  Tensor tensor(DType dtype, const Dims& dims, double scale = 1) {
    Tensor result = Tensor::allocate(dtype, dims);
    const int low = is_signed(dtype) ? -4 : 0;
    const int high = dtype == DType::boolean ? 1 : 11;
    for (int64_t i = 0, count = result.size(); i < count; ++i) {
      result.set(i, is_float(dtype) ? Scalar(between(-128, 128) * scale / 64)
                                    : Scalar(int64_t{between(low, high)}));
    }
    return result;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace quench::testing
