#include "onnx/read_tensor.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/error.h"

namespace quench::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

/// The ways in which a file can give a tensor's elements.
struct Elements {
  std::optional<std::string_view> raw;
  std::vector<float> floats;
  std::vector<double> doubles;
  std::vector<int64_t> integers;
  bool is_external = false;
  std::map<std::string, std::string> external;
};

template <typename Number>
Bytes copy_of(const std::vector<Number>& list) {
  return Bytes::copy_of(list.data(), list.size() * sizeof(Number));
}

/// Each integer holds the bits of one element, or one byte of a packed type.
Bytes narrowed(const std::vector<int64_t>& integers, DType dtype) {
  const size_t width = byte_size(dtype);
  Bytes bytes = Bytes::allocate(integers.size() * width);
  for (size_t i = 0; i < integers.size(); ++i) {
    std::memcpy(bytes.mutable_data() + i * width, &integers[i], width);
  }
  return bytes;
}

Bytes external_bytes(std::map<std::string, std::string> entries, size_t needed,
                     TensorSource& source) {
  const std::string& location = entries["location"];
  const Bytes file = source.open_external(location);
  const size_t offset = entries.contains("offset") ? parse_count(entries["offset"]) : 0;
  const size_t stated = entries.contains("length") ? parse_count(entries["length"]) : 0;
  const size_t length = stated == 0 ? needed : stated;
  if (offset > file.size() || length > file.size() - offset) {
    fail(
        "it takes {} bytes from offset {} of \"{}\", which has only {}. That file is truncated, "
        "or belongs to another model",
        length, offset, location, file.size());
  }
  source.budget.claim(file, length);
  return file.slice(offset, length);
}

Bytes bytes_of(const Elements& elements, DType dtype, size_t needed, TensorSource& source) {
  if (elements.is_external) return external_bytes(elements.external, needed, source);
  if (const auto raw = elements.raw; raw && !raw->empty()) {
    return source.file.slice(raw->data() - source.file.text().data(), raw->size());
  }
  if (dtype == DType::f32) return copy_of(elements.floats);
  if (dtype == DType::f64) return copy_of(elements.doubles);
  return narrowed(elements.integers, dtype);
}

/// Kernels take a bool to be 0 or 1.
Bytes normalised_bools(const Bytes& bytes) {
  Bytes result = Bytes::allocate(bytes.size());
  std::ranges::transform(bytes.text(), result.mutable_data(),
                         [](char byte) { return static_cast<std::byte>(byte != 0); });
  return result;
}

void fill(Tensor& tensor, const Elements& elements, TensorSource& source) {
  constexpr int64_t most_elements = int64_t{1} << 48;
  if (tensor.size() > most_elements) fail("it is too large, with {} elements", tensor.size());
  if (!is_known(tensor.dtype)) return;
  const size_t needed = byte_size(tensor.dtype, tensor.size());
  tensor.bytes = bytes_of(elements, tensor.dtype, needed, source);
  if (tensor.bytes.size() != needed) {
    fail("it has {} bytes, but {} elements of {} take {}", tensor.bytes.size(), tensor.size(),
         dtype_name(tensor.dtype), needed);
  }
  if (tensor.dtype == DType::boolean) tensor.bytes = normalised_bools(tensor.bytes);
}

/// `indices` has a position, or a whole index, for each of the values.
Tensor make_dense(const Tensor& values, const Tensor& indices, const Dims& dims, Budget& budget) {
  if (!is_known(values.dtype) || bit_width(values.dtype) < 8) {
    fail("sparse tensors of {} are not supported", type_name(values.dtype));
  }
  const Dims limits = indices.dims.size() == 2 ? dims : Dims{element_count(dims)};
  if (values.size() > 0 &&
      (indices.dtype != DType::i64 || indices.size() != values.size() * std::ssize(limits))) {
    fail("its indices do not match its values");
  }
  // A real one has some elements that are not zero.
  constexpr size_t free_growth = 32;
  const size_t bytes = byte_size(values.dtype, element_count(dims));
  budget.spend(bytes - std::min(bytes, free_growth * (values.bytes.size() + indices.bytes.size())));
  Tensor dense = Tensor::allocate(values.dtype, dims);
  std::fill_n(dense.bytes.mutable_data(), dense.bytes.size(), std::byte{0});
  const size_t width = byte_size(values.dtype);
  for (int64_t i = 0, next = 0; i < values.size(); ++i) {
    int64_t position = 0;
    for (const int64_t limit : limits) {
      const int64_t at = to_integer(indices.get(next++));
      if (at < 0 || at >= limit) fail("its index {} is out of range", at);
      position = position * limit + at;
    }
    std::memcpy(dense.bytes.mutable_data() + position * width, values.bytes.data() + i * width,
                width);
  }
  return dense;
}

void read_dims(Message& in, Dims& dims) {
  in.append_to(dims, limits::rank);
  check_rank(dims.size());
}

}  // namespace

void check_rank(size_t rank) {
  if (rank > limits::rank) fail("a tensor has more than {} axes, which is the limit", limits::rank);
}

void read_entry(Message& in, std::map<std::string, std::string>& entries, Budget& budget) {
  budget.spend(4 * sizeof(std::string));
  entries.insert(in.entry());
}

DType to_dtype(int64_t number) {
  if (number < 0 || number > UINT8_MAX) fail("{} is not the number of an element type", number);
  return static_cast<DType>(number);
}

size_t parse_count(const std::string& text) {
  size_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("its external data has \"{}\" in place of a number", text);
  }
  return count;
}

Initializer read_tensor(Message in, TensorSource& source) {
  Initializer result{.tensor = {.dtype = DType{}}};
  Elements elements;
  while (in.next()) {
    switch (in.field()) {
        // clang-format off
      case field::tensor::name: result.name = in.text(); break;
      case field::tensor::dims: read_dims(in, result.tensor.dims); break;
      case field::tensor::dtype: result.tensor.dtype = to_dtype(in.integer()); break;
      case field::tensor::raw: elements.raw = in.bytes(); break;
      case field::tensor::floats: in.append_to(elements.floats); break;
      case field::tensor::doubles: in.append_to(elements.doubles); break;
      case field::tensor::int32s:
      case field::tensor::int64s:
      case field::tensor::uint64s: in.append_to(elements.integers); break;
      case field::tensor::external: read_entry(in, elements.external, source.budget); break;
      case field::tensor::location: elements.is_external = in.integer() != 0; break;
      default: break;
        // clang-format on
    }
  }
  try {
    fill(result.tensor, elements, source);
  } catch (const Error& error) {
    fail("tensor \"{}\": {}", result.name, error.what());
  }
  return result;
}

Initializer read_sparse_tensor(Message in, TensorSource& source) {
  Initializer values{.tensor = {.dtype = DType{}}};
  Tensor indices;
  Dims dims;
  while (in.next()) {
    switch (in.field()) {
        // clang-format off
      case field::sparse_tensor::values: values = read_tensor(in.message(), source); break;
      case field::sparse_tensor::indices: indices = read_tensor(in.message(), source).tensor; break;
      case field::sparse_tensor::dims: read_dims(in, dims); break;
      default: break;
        // clang-format on
    }
  }
  try {
    return {values.name, make_dense(values.tensor, indices, dims, source.budget)};
  } catch (const Error& error) {
    fail("sparse tensor \"{}\": {}", values.name, error.what());
  }
}

}  // namespace quench::onnx
