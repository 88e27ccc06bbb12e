#include "base/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "base/parallel.h"

namespace quench {
namespace {

// Elements are copied in and out, since they may be misaligned.
template <typename T>
T load(const Tensor& tensor, int64_t position) {
  T value;
  std::memcpy(&value, tensor.bytes.data() + position * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(const Tensor& tensor, int64_t position, T value) {
  std::memcpy(tensor.bytes.mutable_data() + position * sizeof(T), &value, sizeof(T));
}

int64_t load_nibble(const Tensor& tensor, int64_t position) {
  return (load<uint8_t>(tensor, position / 2) >> (position % 2 * 4)) & 0xf;
}

void store_nibble(const Tensor& tensor, int64_t position, int64_t value) {
  const int64_t shift = position % 2 * 4;
  const int other = load<uint8_t>(tensor, position / 2) & (0xf0 >> shift);
  store<uint8_t>(tensor, position / 2, other | ((value & 0xf) << shift));
}

[[noreturn]] void fail_not_native(DType dtype) {
  fail("elements of type {} cannot be used here; cast them to a wider type", dtype_name(dtype));
}

template <typename Real>
Real as_real(Scalar value) {
  return std::visit([](auto number) { return static_cast<Real>(number); }, value);
}

uint64_t as_unsigned(Scalar value) {
  const double* real = std::get_if<double>(&value);
  if (real != nullptr && *real >= 0x1p63) {
    return *real < 0x1p64 ? static_cast<uint64_t>(*real) : std::numeric_limits<uint64_t>::max();
  }
  return to_integer(value);
}

constexpr int64_t block_size = 1 << 14;

int64_t block_count(int64_t elements) { return (elements + block_size - 1) / block_size; }

/// Runs `work(first, count, worker)` over blocks of the elements, on many threads.
template <typename Work>
void for_each_block(int64_t elements, const Work& work) {
  parallel_for(block_count(elements), [&](int64_t block, int worker) {
    const int64_t first = block * block_size;
    work(first, std::min(block_size, elements - first), worker);
  });
}

/// Calls `use` with a function that reads the tensor's elements as floating-point numbers.
template <typename Use>
void with_float_reader(const Tensor& tensor, const Use& use) {
  switch (tensor.dtype) {
    case DType::f16:
      return use([&](int64_t i) { return half_to_float(load<uint16_t>(tensor, i)); });
    case DType::bf16:
      return use([&](int64_t i) { return bfloat_to_float(load<uint16_t>(tensor, i)); });
    case DType::f8e4m3fn:
      return use([&](int64_t i) { return e4m3_to_float(load<uint8_t>(tensor, i)); });
    case DType::f32:
      return use([&](int64_t i) { return load<float>(tensor, i); });
    case DType::f64:
      return use([&](int64_t i) { return load<double>(tensor, i); });
    default:
      fail_not_native(tensor.dtype);
  }
}

template <typename Encode>
void convert_floats(const Tensor& from, const Tensor& to, const Encode& encode) {
  with_float_reader(from, [&](const auto& read) {
    for_each_block(from.size(), [&](int64_t first, int64_t count, int) {
      for (int64_t i = first; i < first + count; ++i) store(to, i, encode(read(i)));
    });
  });
}

template <typename T>
Tensor tensor_of(DType dtype, Dims dims, const std::vector<T>& values) {
  ensure(element_count(dims) == std::ssize(values), "a tensor has one value for each element");
  return {dtype, std::move(dims), Bytes::copy_of(values.data(), values.size() * sizeof(T))};
}

}  // namespace

int64_t element_count(const Dims& dims) {
  int64_t count = 1;
  bool overflow = false;
  for (const int64_t size : dims) {
    if (size < 0) fail("the shape [{}] has a negative size", fmt::join(dims, ","));
    overflow |= __builtin_mul_overflow(count, size, &count);
  }
  if (overflow && std::find(dims.begin(), dims.end(), 0) == dims.end()) {
    fail("the shape [{}] has too many elements", fmt::join(dims, ","));
  }
  return count;
}

double to_double(Scalar value) { return as_real<double>(value); }

int64_t to_integer(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  const double real = std::get<double>(value);
  if (std::isnan(real)) return 0;
  if (real >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(real, -0x1p63));
}

Tensor Tensor::allocate(DType dtype, Dims dims) {
  Bytes bytes = Bytes::allocate(byte_size(dtype, element_count(dims)));
  // Leaves no undefined half byte after an odd number of 4-bit elements.
  if (!bytes.empty()) bytes.mutable_data()[bytes.size() - 1] = std::byte{0};
  return {dtype, std::move(dims), std::move(bytes)};
}

Tensor Tensor::filled(DType dtype, Dims dims, Scalar value) {
  Tensor tensor = allocate(dtype, std::move(dims));
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) tensor.set(i, value);
  return tensor;
}

Tensor Tensor::of_floats(Dims dims, const std::vector<float>& values) {
  return tensor_of(DType::f32, std::move(dims), values);
}

Tensor Tensor::of_integers(Dims dims, const std::vector<int64_t>& values) {
  return tensor_of(DType::i64, std::move(dims), values);
}

Scalar Tensor::get(int64_t position) const {
  // clang-format off
  switch (dtype) {
    case DType::f16:     return double{half_to_float(load<uint16_t>(*this, position))};
    case DType::bf16:    return double{bfloat_to_float(load<uint16_t>(*this, position))};
    case DType::f8e4m3fn: return double{e4m3_to_float(load<uint8_t>(*this, position))};
    case DType::f32:     return double{load<float>(*this, position)};
    case DType::f64:     return load<double>(*this, position);
    case DType::boolean: return int64_t{load<uint8_t>(*this, position) != 0};
    case DType::u4:      return load_nibble(*this, position);
    case DType::i4:      return (load_nibble(*this, position) ^ 8) - 8;
    case DType::u8:      return int64_t{load<uint8_t>(*this, position)};
    case DType::i8:      return int64_t{load<int8_t>(*this, position)};
    case DType::u16:     return int64_t{load<uint16_t>(*this, position)};
    case DType::i16:     return int64_t{load<int16_t>(*this, position)};
    case DType::u32:     return int64_t{load<uint32_t>(*this, position)};
    case DType::i32:     return int64_t{load<int32_t>(*this, position)};
    case DType::u64:
    case DType::i64:     return load<int64_t>(*this, position);
    default:             fail_not_native(dtype);
  }
  // clang-format on
}

void Tensor::set(int64_t position, Scalar value) const {
  // clang-format off
  switch (dtype) {
    case DType::f16:     return store(*this, position, float_to_half(as_real<float>(value)));
    case DType::bf16:    return store(*this, position, float_to_bfloat(as_real<float>(value)));
    case DType::f8e4m3fn: return store(*this, position, float_to_e4m3(as_real<float>(value)));
    case DType::f32:     return store(*this, position, as_real<float>(value));
    case DType::f64:     return store(*this, position, to_double(value));
    case DType::boolean: return store<uint8_t>(*this, position, to_double(value) != 0);
    case DType::u4:
    case DType::i4:      return store_nibble(*this, position, to_integer(value));
    case DType::u8:
    case DType::i8:      return store<uint8_t>(*this, position, to_integer(value));
    case DType::u16:
    case DType::i16:     return store<uint16_t>(*this, position, to_integer(value));
    case DType::u32:
    case DType::i32:     return store<uint32_t>(*this, position, to_integer(value));
    case DType::u64:     return store(*this, position, as_unsigned(value));
    case DType::i64:     return store(*this, position, to_integer(value));
    default:             fail_not_native(dtype);
  }
  // clang-format on
}

Tensor convert(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  Tensor result = Tensor::allocate(dtype, tensor.dims);
  const bool from_float = is_float(tensor.dtype);
  if (tensor.dtype == DType::f32 && dtype == DType::f16) {
    for_each_block(tensor.size(), [&](int64_t first, int64_t count, int) {
      floats_to_halves(tensor.bytes.data() + byte_size(DType::f32, first),
                       result.bytes.mutable_data() + byte_size(dtype, first), count);
    });
  } else if (from_float && dtype == DType::f16) {
    convert_floats(tensor, result, float_to_half);
  } else if (from_float && dtype == DType::bf16) {
    convert_floats(tensor, result, float_to_bfloat);
  } else if (from_float && dtype == DType::f8e4m3fn) {
    convert_floats(tensor, result, float_to_e4m3);
  } else if (from_float && dtype == DType::f32) {
    convert_floats(tensor, result, [](float value) { return value; });
  } else {
    const bool above_i64 = tensor.dtype == DType::u64 && is_float(dtype);
    for_each_block(tensor.size(), [&](int64_t first, int64_t count, int) {
      for (int64_t i = first; i < first + count; ++i) {
        result.set(i, above_i64 ? static_cast<double>(load<uint64_t>(tensor, i)) : tensor.get(i));
      }
    });
  }
  return result;
}

double largest_magnitude(const Tensor& tensor) {
  std::vector<double> by_worker(thread_count(), 0.0);
  with_float_reader(tensor, [&](const auto& read) {
    using Real = decltype(read(0));
    for_each_block(tensor.size(), [&](int64_t first, int64_t count, int worker) {
      Real largest = 0;
      for (int64_t i = first; i < first + count; ++i) {
        const Real magnitude = std::abs(read(i));
        if (magnitude > largest && std::isfinite(magnitude)) [[unlikely]]
          largest = magnitude;
      }
      by_worker[worker] = std::max<double>(by_worker[worker], largest);
    });
  });
  return *std::max_element(by_worker.begin(), by_worker.end());
}

}  // namespace quench
