#include "cli/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/limits.h"
#include "onnx/foreign_files.h"

namespace quench::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

using TypeCode = std::pair<std::string_view, DType>;
constexpr std::array<TypeCode, 12> type_codes = {{{"b1", DType::boolean},
                                                  {"u1", DType::u8},
                                                  {"u2", DType::u16},
                                                  {"u4", DType::u32},
                                                  {"u8", DType::u64},
                                                  {"i1", DType::i8},
                                                  {"i2", DType::i16},
                                                  {"i4", DType::i32},
                                                  {"i8", DType::i64},
                                                  {"f2", DType::f16},
                                                  {"f4", DType::f32},
                                                  {"f8", DType::f64}}};

/// The header, which is a Python dict literal, from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(": ", header.find(':', header.find(key)));
  if (start == std::string_view::npos) fail("its header has no \"{}\"", key);
  return header.substr(start);
}

Dims parse_shape(std::string_view tuple) {
  if (!tuple.starts_with('(') || tuple.find(')') == std::string_view::npos) {
    fail("the shape in its header is not a list of sizes");
  }
  tuple = tuple.substr(0, tuple.find(')'));
  Dims dims;
  while (true) {
    tuple.remove_prefix(std::min(tuple.find_first_not_of("(, L"), tuple.size()));
    if (tuple.empty()) return dims;
    const auto [end, error] =
        std::from_chars(tuple.data(), tuple.data() + tuple.size(), dims.emplace_back());
    if (error != std::errc()) fail("the shape in its header is not a list of sizes");
    if (dims.size() > limits::rank) fail("it has more than {} axes", limits::rank);
    tuple.remove_prefix(end - tuple.data());
  }
}

/// From a quoted description, such as '<f4'.
DType parse_type(std::string_view quoted) {
  const std::string_view description = quoted.substr(1, quoted.find(quoted[0], 1) - 1);
  const auto* code = std::ranges::find_if(type_codes, [&](const TypeCode& candidate) {
    return description.find_first_of("<>|=") == 0 && description.substr(1) == candidate.first;
  });
  if (code == type_codes.end()) {
    fail("its elements ({}) are not booleans, integers or floats", description.substr(0, 40));
  }
  return code->second;
}

Tensor from_column_major(const Tensor& stored) {
  Tensor result = Tensor::allocate(stored.dtype, stored.dims);
  const size_t width = byte_size(stored.dtype);
  for (int64_t from = 0, count = stored.size(); from < count; ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t size : stored.dims) {
      to = to * size + rest % size;
      rest /= size;
    }
    std::memcpy(result.bytes.mutable_data() + to * width, stored.bytes.data() + from * width,
                width);
  }
  return result;
}

bool is_column_major(std::string_view header) {
  const std::string_view value = value_of(header, "fortran_order");
  if (!value.starts_with("True") && !value.starts_with("False")) {
    fail("its header is damaged: \"fortran_order\" is neither True nor False");
  }
  return value.starts_with("True");
}

Bytes swap_bytes(const Bytes& stored, size_t width) {
  Bytes result = Bytes::allocate(stored.size());
  for (size_t at = 0; at < stored.size(); at += width) {
    std::reverse_copy(stored.data() + at, stored.data() + at + width, result.mutable_data() + at);
  }
  return result;
}

}  // namespace

Tensor parse_npy(const Bytes& file) {
  const std::string_view text = file.text();
  if (const auto mistake = onnx::describe_failed_download(text)) fail("{}", *mistake);
  if (text.starts_with("PK")) fail("it is a zip archive. Save one array with numpy.save");
  if (!text.starts_with(magic) || text.size() < 12) {
    fail("it is not a .npy file. Save the array with numpy.save");
  }
  const size_t length_bytes = text[magic.size()] == 1 ? 2 : 4;
  const size_t header_start = magic.size() + 2 + length_bytes;
  uint32_t length = 0;
  std::memcpy(&length, text.data() + header_start - length_bytes, length_bytes);
  if (length > text.size() - header_start) fail("it is cut short, inside its header");
  const std::string_view header = text.substr(header_start, length);

  const std::string_view type = value_of(header, "descr");
  Tensor tensor = {parse_type(type), parse_shape(value_of(header, "shape"))};
  const size_t size = byte_size(tensor.dtype, tensor.size());
  const size_t present = text.size() - header_start - length;
  if (size > present) fail("it is cut short: it has {} of {} bytes of elements", present, size);
  tensor.bytes = file.slice(header_start + length, size);

  if (type[1] == '>') tensor.bytes = swap_bytes(tensor.bytes, byte_size(tensor.dtype));
  return is_column_major(header) ? from_column_major(tensor) : tensor;
}

Tensor read_npy(const std::filesystem::path& path) {
  const Bytes file = read_file(path);
  try {
    return parse_npy(file);
  } catch (const Error& error) {
    fail("cannot read \"{}\": {}", path.string(), error.what());
  }
}

bool holds_text(const std::filesystem::path& path) {
  constexpr std::string_view key = "{'descr': '";
  const Bytes file = map_file(path);
  const std::string_view start = file.text().substr(0, 32);
  const size_t at = start.find(key);
  // The kind of element follows the byte order.
  return start.starts_with(magic) && at != start.npos &&
         start.find_first_of("USO", at) == at + key.size() + 1;
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const Tensor stored = tensor.dtype == DType::bf16 ? convert(tensor, DType::f32) : tensor;
  const auto* code = std::ranges::find(type_codes, stored.dtype, &TypeCode::second);
  if (code == type_codes.end()) {
    fail("cannot write \"{}\": .npy has no type for {}", path.string(), dtype_name(stored.dtype));
  }
  std::string header =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{})}}", code->first,
                  fmt::join(stored.dims, ", "), stored.dims.size() == 1 ? "," : "");
  // The elements start at a multiple of 64 bytes, after a newline.
  header.append(63 - (magic.size() + 4 + header.size()) % 64, ' ').push_back('\n');
  const std::string version_and_length = {1, 0, static_cast<char>(header.size() % 256),
                                          static_cast<char>(header.size() / 256)};
  const std::array<std::string_view, 4> pieces = {magic, version_and_length, header,
                                                  stored.bytes.text()};
  write_file(path, pieces);
}

}  // namespace quench::cli
