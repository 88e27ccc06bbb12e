#include "base/tensor.h"

#include <cmath>
#include <limits>

#include "base/expect_error.h"

namespace quench {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

TEST(Half, KnownValues) {
  EXPECT_EQ(half_to_float(0x3c00), 1);
  EXPECT_EQ(half_to_float(0xfbff), -65504);
  EXPECT_EQ(half_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(half_to_float(0x7c00), infinity);
  EXPECT_EQ(float_to_half(-0.0F), 0x8000);
  EXPECT_EQ(float_to_half(65519.0F), 0x7bff);
  EXPECT_EQ(float_to_half(65520.0F), 0x7c00);
  EXPECT_EQ(float_to_half(-1e30F), 0xfc00);
  EXPECT_TRUE(std::isnan(half_to_float(float_to_half(NAN))));
  EXPECT_TRUE(std::isnan(bfloat_to_float(float_to_bfloat(NAN))));
}

void expect_rounding_to_nearest_even(float (*widen)(uint16_t), uint16_t (*narrow)(float),
                                     int largest) {
  for (int bits = 0; bits < largest; ++bits) {
    const float low = widen(bits);
    const float middle = low + (widen(bits + 1) - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, infinity)), bits + 1);
  }
}

TEST(Half, EveryIntervalRoundsToNearestEven) {
  expect_rounding_to_nearest_even(half_to_float, float_to_half, 0x7bff);
  expect_rounding_to_nearest_even(bfloat_to_float, float_to_bfloat, 0x7f7f);
}

TEST(Tensor, ImpossibleSizesAreErrors) {
  constexpr int64_t huge = int64_t{1} << 40U;
  EXPECT_ERROR(element_count({2, -1}), "negative");
  EXPECT_ERROR(element_count({huge, huge}), "too many elements");
  EXPECT_EQ(element_count({huge, huge, 0}), 0);
  EXPECT_ERROR(Tensor::allocate(DType::f32, {huge, 1 << 16}), "out of host memory");
}

TEST(Tensor, SetConvertsToTheElementType) {
  const auto stored = [](DType dtype, Scalar value) {
    return to_integer(Tensor::filled(dtype, {3}, value).get(1));
  };
  EXPECT_EQ(stored(DType::u8, int64_t{300}), 44);
  EXPECT_EQ(stored(DType::i32, -2.9), -2);
  EXPECT_EQ(stored(DType::i4, int64_t{-3}), -3);
  EXPECT_EQ(stored(DType::boolean, 0.25), 1);
  EXPECT_EQ(stored(DType::i64, 1e30), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(stored(DType::i64, double{NAN}), 0);
}

TEST(Tensor, LargeMisalignedTensorsConvertAndAreMeasured) {
  constexpr int64_t count = 50'001;
  const Tensor tensor = {DType::f32, {count}, Bytes::allocate(count * 4 + 1).slice(1, count * 4)};
  for (int64_t i = 0; i < count; ++i) tensor.set(i, -(i % 2000));
  tensor.set(7, double{infinity});
  EXPECT_EQ(largest_magnitude(tensor), 1999);

  const Tensor back = convert(convert(tensor, DType::f16), DType::f32);
  EXPECT_EQ(back.bytes.text(), tensor.bytes.text());
}

}  // namespace
}  // namespace quench
