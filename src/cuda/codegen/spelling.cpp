#include "cuda/codegen/spelling.h"

#include <array>
#include <cmath>

#include "base/error.h"

namespace quench::cuda {
namespace {

template <typename Real>
std::string real_literal(Real value, std::string_view type, std::string_view suffix) {
  if (std::isnan(value)) return fmt::format("{}(not_a_number())", type);
  if (std::isinf(value)) return fmt::format("{}({}infinity())", type, value < 0 ? "-" : "");
  std::string digits = fmt::format("{}", value);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  digits += suffix;
  return std::signbit(value) ? "(" + digits + ")" : digits;
}

}  // namespace

std::string_view storage_type(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::f32: return "float";
    case DType::f64: return "double";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::f8e4m3fn: return "e4m3";
    case DType::boolean: return "bool";
    case DType::i8: return "signed char";
    case DType::u8: return "unsigned char";
    case DType::i16: return "short";
    case DType::u16: return "unsigned short";
    case DType::i32: return "int";
    case DType::u32: return "unsigned";
    case DType::i64: return "long long";
    case DType::u64: return "unsigned long long";
    default: fail("internal error: kernels have no type {}. Please report this", dtype_name(dtype));
      // clang-format on
  }
}

std::string_view value_type(DType dtype) { return is_half(dtype) ? "float" : storage_type(dtype); }

std::string literal(Scalar number, DType dtype) {
  if (dtype == DType::boolean) return to_double(number) != 0 ? "true" : "false";
  if (dtype == DType::f64) return real_literal(to_double(number), "double", "");
  if (is_float(dtype)) return real_literal(static_cast<float>(to_double(number)), "float", "F");
  // The least int64 has no decimal literal.
  const int64_t whole = to_integer(number);
  const std::string digits = whole == INT64_MIN ? "1ULL << 63" : std::to_string(whole);
  return fmt::format("static_cast<{}>({})", storage_type(dtype), digits);
}

std::string_view combiner_type(ReduceOp op) {
  constexpr std::array<std::string_view, 4> names = {"scalar::Sum", "scalar::Product",
                                                     "scalar::Min", "scalar::Max"};
  return names.at(static_cast<size_t>(op));
}

}  // namespace quench::cuda
