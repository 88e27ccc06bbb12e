// A line such as "TRT-8601-EntropyCalibration2", then "name: 3c010a14" with the bits of each scale.

#include <quench/accuracy.h>

#include <bit>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace quench {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blank(" \t\r\0", 4);
  text.remove_prefix(std::min(text.find_first_not_of(blank), text.size()));
  return text.substr(0, text.find_last_not_of(blank) + 1);
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return trimmed(line);
}

std::optional<float> parse_bits(std::string_view digits) {
  uint32_t bits = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, bits, 16);
  if (error != std::errc() || stop != end) return std::nullopt;
  return std::bit_cast<float>(bits);
}

}  // namespace

Scales parse_calibration_cache(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("the calibration cache is in UTF-16. Save it as UTF-8");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (!take_line(text).starts_with("TRT-")) {
    fail(
        "this is not a calibration cache: its first line does not start with \"TRT-\". "
        "Delete it, and calibrate again");
  }
  Scales scales;
  for (int number = 2; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (line.empty()) continue;
    const size_t colon = line.rfind(':');
    const auto scale =
        colon == line.npos ? std::nullopt : parse_bits(trimmed(line.substr(colon + 1)));
    if (!scale) {
      fail(
          "line {} of the calibration cache is not a name, a colon and 8 hexadecimal digits: "
          "\"{}\". Delete the cache, and calibrate again",
          number, line.substr(0, 80));
    }
    // TensorRT also lists tensors that were all zeros, or held infinities.
    if (std::isnormal(*scale) && *scale > 0) scales[std::string(line.substr(0, colon))] = *scale;
  }
  return scales;
}

std::string calibration_cache_text(const Scales& scales, Calibration method) {
  std::string text =
      fmt::format("TRT-101303-{}\n",
                  method == Calibration::min_max ? "MinMaxCalibration" : "EntropyCalibration2");
  for (const auto& [name, scale] : scales) {
    if (name.find('\n') != std::string::npos) continue;  // The format cannot hold it.
    text += fmt::format("{}: {:08x}\n", name, std::bit_cast<uint32_t>(scale));
  }
  return text;
}

}  // namespace quench
