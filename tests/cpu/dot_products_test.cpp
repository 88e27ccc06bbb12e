#include "cpu/simd/dot_products.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "cpu/simd/simd.h"
#include "cpu/step/cuts.h"

namespace quench::cpu {
namespace {

/// Half of the bytes are extremes, at which a saturating instruction would go wrong.
template <typename Byte>
std::vector<Byte> random_bytes(int64_t count) {
  std::mt19937 random(count);
  constexpr std::array extremes = {0, 127, 128, 255};
  std::vector<Byte> bytes(count);
  for (Byte& byte : bytes) {
    byte = static_cast<Byte>(random() % 2 == 0 ? extremes[random() % 4] : random());
  }
  return bytes;
}

void expect_exact(const DotKernels& kernels, bool is_signed, int64_t rows) {
  constexpr int64_t depth = 76;
  const int64_t width = kernels.panel_width;
  const int64_t group = kernels.group_size();
  const int64_t room = round_up(rows, kernels.multiple);
  const int64_t padded_depth = round_up(depth, group * kernels.multiple);
  const auto a = random_bytes<uint8_t>(rows * depth);
  auto b = random_bytes<int8_t>(depth * width);
  for (int8_t& weight : b) {
    weight = static_cast<int8_t>(
        std::clamp<int>(weight, -kernels.largest_weight, kernels.largest_weight));
  }
  b.resize(padded_depth * width);
  const int64_t pitch = padded_depth * 4 / group;
  std::vector<std::byte> terms(room * pitch, std::byte{99});
  std::vector<const uint8_t*> starts(rows);
  for (int64_t row = 0; row < rows; ++row) starts[row] = &a[row * depth];
  // In two stretches, whose lengths vary with the rows.
  kernels.pack({starts.data(), 1, rows, 0, rows, is_signed, terms.data(), pitch});
  kernels.pack(
      {starts.data(), 1, rows, rows, depth - rows, is_signed, &terms[rows * 4 / group], pitch});

  std::vector<int32_t> sums(room * width, 7);
  std::vector<float> floats(sums.size());
  DotProduct product = {terms.data(), pitch, rows,        depth / group, b.data(),
                        sums.data(),  width, sums.data(), width};
  if (kernels.begin != nullptr) kernels.begin();
  kernels.multiply(product);
  product.sums = floats.data();
  product.as_floats = true;
  kernels.multiply(product);
  if (kernels.end != nullptr) kernels.end();

  for (int64_t i = 0; i < rows * width; ++i) {
    int32_t expected = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const uint8_t byte = a[i / width * depth + k];
      const int term = (is_signed ? static_cast<int8_t>(byte) : byte) + kernels.shift(is_signed);
      expected += term * b[(k / group * width + i % width) * group + k % group];
    }
    ASSERT_EQ(sums[i], 7 + expected) << kernels.name;
    ASSERT_EQ(floats[i], static_cast<float>(7 + 2 * expected)) << kernels.name;
  }
}

TEST(DotProducts, EveryInstructionSetIsExact) {
  for (const DotKernels* kernels : supported_dot_kernels(simd().name)) {
    for (int64_t rows = 1; rows <= 50; ++rows) {
      expect_exact(*kernels, false, rows);
      expect_exact(*kernels, true, rows);
    }
  }
}

}  // namespace
}  // namespace quench::cpu
