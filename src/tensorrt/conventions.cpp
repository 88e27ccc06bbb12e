#include "tensorrt/conventions.h"

#include <fmt/format.h>
#include <quench/devices.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "base/dtype.h"
#include "base/error.h"

namespace quench::tensorrt {
namespace {

struct DataTypeRow {
  DType dtype;
  std::string_view name;
};

/// In the order of their values.
constexpr DataTypeRow data_types[] = {
    {DType::f32, "FLOAT"},    {DType::f16, "HALF"},     {DType::i8, "INT8"},
    {DType::i32, "INT32"},    {DType::boolean, "BOOL"}, {DType::u8, "UINT8"},
    {DType::f8e4m3fn, "FP8"}, {DType::bf16, "BF16"},    {DType::i64, "INT64"},
    {DType::i4, "INT4"},      {DType::f4e2m1, "FP4"},   {DType::f8e8m0, "E8M0"}};

}  // namespace

Release default_release() {
  const char* setting = std::getenv("QUENCH_TENSORRT_API");
  const std::string_view api = setting != nullptr ? setting : "";
  if (api.empty() || api == "10") return Release::v10;
  if (api == "8") return Release::v8;
  if (api == "11") return Release::v11;
  fail("QUENCH_TENSORRT_API is \"{}\", but must be 8 (for 7.x and 8.x scripts), 10 or 11", api);
}

std::string_view version() {
  const Release release = default_release();
  if (release == Release::v8) return "8.6.1";
  return release == Release::v10 ? "10.13.3.9" : "11.1.0.106";
}

std::string introduction() {
  return fmt::format("Quench {} is in use, with the interface of TensorRT {}", quench::version(),
                     version());
}

void refuse_unusable_gpu() {
  const std::optional<std::string> reason = cpu_fallback_reason();
  if (!reason || !is_gpu_out_of_order()) return;
  fail("cannot use the GPU: {}. To run on the CPU instead, on host memory, set QUENCH_DEVICE=cpu",
       *reason);
}

bool platform_has_tf32() noexcept try {
  return gpu_architecture().value_or(80) >= 80;
} catch (const std::exception&) {
  return false;  // A build will say what is wrong.
}

LoadOptions library_options(Log::Sink logger) {
  refuse_unusable_gpu();
  if (const std::optional<std::string> reason = cpu_fallback_reason()) {
    logger(Severity::warning,
           fmt::format("using the CPU, as there is no usable GPU: {}. Addresses must be of host "
                       "memory. QUENCH_DEVICE=cpu silences this",
                       *reason));
  }
  return {.log = std::move(logger)};
}

DType binding_type(DType dtype, Release release) {
  switch (dtype) {
    case DType::f16:
    case DType::bf16:
    case DType::f8e4m3fn:
    case DType::f8e8m0:
    case DType::boolean:
    case DType::u8:
    case DType::i8:
      return dtype;
    // An engine takes these a byte each, whereas TensorRT's INT4 is packed.
    case DType::u4:
    case DType::i4:
      return DType::i8;
    case DType::u32:
    case DType::u64:
    case DType::i64:
      return release == Release::v8 ? DType::i32 : DType::i64;
    default:
      return is_float(dtype) ? DType::f32 : DType::i32;
  }
}

bool can_be_bound(DType dtype) { return binding_type(dtype, Release::v10) == dtype; }

DType from_data_type(int value) {
  if (value < 0 || value >= std::ssize(data_types)) fail("{} is not a DataType", value);
  return data_types[value].dtype;
}

int to_data_type(DType dtype) {
  const auto* row = std::ranges::find(data_types, dtype, &DataTypeRow::dtype);
  if (row == std::end(data_types)) fail("TensorRT has no type for {}", to_string(dtype));
  return static_cast<int>(row - data_types);
}

std::string data_type_name(DType dtype) {
  return fmt::format("DataType.{}", data_types[to_data_type(dtype)].name);
}

bool is_dynamic(const Dims& shape) { return std::ranges::count(shape, -1) > 0; }

bool is_within(const Dims& shape, const Dims& min, const Dims& max) {
  return std::ranges::equal(min, shape, std::less_equal()) &&
         std::ranges::equal(shape, max, std::less_equal());
}

void widen(ShapeRange& range, const ShapeRange& other) {
  for (size_t axis = 0; axis < std::min(range.min.size(), other.min.size()); ++axis) {
    range.min[axis] = std::min(range.min[axis], other.min[axis]);
  }
  for (size_t axis = 0; axis < std::min(range.max.size(), other.max.size()); ++axis) {
    range.max[axis] = std::max(range.max[axis], other.max[axis]);
  }
}

std::optional<Dims> strides_of(const Dims& shape) {
  if (is_dynamic(shape)) return std::nullopt;
  Dims strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

std::string tuple_text(const Dims& shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

std::string list_text(const std::vector<std::string>& names) {
  return names.empty() ? "[]" : fmt::format("['{}']", fmt::join(names, "', '"));
}

}  // namespace quench::tensorrt
