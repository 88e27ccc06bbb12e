#include "tensorrt/config.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

[[noreturn]] void refuse_range(const std::string& input, const ShapeRange& range,
                               std::string_view rule) {
  fail(
      "the profile of \"{}\" is inconsistent: min {}, opt {}, max {}. Give all three one length, "
      "with {} throughout",
      input, tuple_text(range.min), tuple_text(range.opt), tuple_text(range.max), rule);
}

}  // namespace

void OptimizationProfile::set_shape(const std::string& input, ShapeRange range) {
  const bool is_negative = std::ranges::any_of(range.min, [](int64_t size) { return size < 0; });
  if (is_negative || !is_within(range.opt, range.min, range.max)) {
    refuse_range(input, range, "0 <= min <= opt <= max");
  }
  shapes_[input] = std::move(range);
}

void OptimizationProfile::set_values(const std::string& input, ShapeRange range) {
  if (!is_within(range.opt, range.min, range.max)) refuse_range(input, range, "min <= opt <= max");
  values_[input] = std::move(range);
}

TimingCache create_timing_cache(std::span<const std::byte> bytes, const Log& log) {
  try {
    if (!bytes.empty()) return TimingCache::deserialize(bytes);
  } catch (const Error& error) {
    log(Severity::warning, "starting with an empty timing cache: {}", error.what());
  }
  return {};
}

}  // namespace quench::tensorrt
