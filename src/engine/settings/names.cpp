#include "engine/settings/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/error.h"
#include "base/tensor.h"

namespace quench {
namespace {

constexpr std::array<std::string_view, 6> precision_names = {"fp32", "tf32", "fp16",
                                                             "bf16", "int8", "fp8"};

}  // namespace

std::string_view version() { return QUENCH_VERSION; }

std::string_view to_string(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::boolean:    return "bool";
    case DType::u4:         return "uint4";
    case DType::u8:         return "uint8";
    case DType::u16:        return "uint16";
    case DType::u32:        return "uint32";
    case DType::u64:        return "uint64";
    case DType::i4:         return "int4";
    case DType::i8:         return "int8";
    case DType::i16:        return "int16";
    case DType::i32:        return "int32";
    case DType::i64:        return "int64";
    case DType::f4e2m1:     return "float4_e2m1fn";
    case DType::f8e4m3fn:   return "float8_e4m3fn";
    case DType::f8e4m3fnuz: return "float8_e4m3fnuz";
    case DType::f8e5m2:     return "float8_e5m2";
    case DType::f8e5m2fnuz: return "float8_e5m2fnuz";
    case DType::f8e8m0:     return "float8_e8m0fnu";
    case DType::f16:        return "float16";
    case DType::bf16:       return "bfloat16";
    case DType::f32:        return "float32";
    case DType::f64:        return "float64";
  }
  // clang-format on
  return "an unknown type";
}

std::string_view to_string(Precision precision) {
  return precision_names.at(static_cast<size_t>(precision));
}

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(precision_names, lower_case(name));
  if (found == precision_names.end()) {
    fail("\"{}\" is not a precision. Use fp32, tf32, fp16, bf16, int8 or fp8", name);
  }
  return static_cast<Precision>(found - precision_names.begin());
}

size_t size_in_bytes(DType dtype, const Dims& shape) {
  return byte_size(dtype, element_count(shape));
}

std::string shape_text(const Dims& shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }

std::string shape_text(const TensorInfo& info) {
  std::vector<std::string> axes = info.axis_names;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (info.shape[axis] >= 0) axes[axis] = std::to_string(info.shape[axis]);
  }
  return fmt::format("[{}]", fmt::join(axes, ","));
}

std::string shapes_text(const std::vector<TensorInfo>& inputs, const std::vector<Dims>& shapes) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto alike = std::ranges::count(shapes, shapes[i]);
    const bool are_many = alike > 3;
    if (are_many && &*std::ranges::find(shapes, shapes[i]) != &shapes[i]) continue;
    parts.push_back(inputs[i].name + "=" + shape_text(shapes[i]));
    if (are_many) parts.back() += fmt::format(" and {} more of that shape", alike - 1);
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string names_text(const std::vector<std::string>& names) {
  constexpr size_t most = 12;
  if (names.empty()) return "none";
  const auto shown = std::span(names).first(std::min(names.size(), most));
  return fmt::format("\"{}\"{}", fmt::join(shown, "\", \""),
                     names.size() > most ? fmt::format(" and {} more", names.size() - most) : "");
}

size_t input_position(const std::vector<TensorInfo>& inputs, std::string_view name) {
  const auto found = std::ranges::find(inputs, name, &TensorInfo::name);
  if (found != inputs.end()) return found - inputs.begin();
  std::vector<std::string> names;
  for (const TensorInfo& input : inputs) names.push_back(input.name);
  fail("the model has no input \"{}\". Its inputs are {}", name, names_text(names));
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

}  // namespace quench
