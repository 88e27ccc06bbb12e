// A line such as "TRT-8601-EntropyCalibration2", then "name: 3c010a14" with the bits of each scale.

#include <quench/accuracy.h>

#include <bit>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace quench {
namespace {

/// Ends the first line of a cache whose scales come from generated inputs.
constexpr std::string_view generated_mark = "-GeneratedInputs";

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

/// TensorRT leaves out leading zeros, but only a scale of 0 or next to it has any. So any other
/// with fewer than 8 digits has lost some, as has a last one that is not 0.
std::optional<float> parse_scale(std::string_view text, bool is_last) {
  const std::string_view digits = trimmed(text);
  uint32_t bits = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, bits, 16);
  if (error != std::errc() || stop != end) return std::nullopt;
  const auto scale = std::bit_cast<float>(bits);
  const bool is_cut = digits.size() < 8 && (is_last ? text != " 0" : std::isnormal(scale));
  return is_cut ? std::nullopt : std::optional(scale);
}

}  // namespace

Scales parse_calibration_cache(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("the calibration cache is in UTF-16. Save it as UTF-8");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const std::string_view header = take_line(text);
  if (!header.starts_with("TRT-")) {
    fail(
        "this is not a calibration cache: its first line does not start with \"TRT-\". "
        "Give the cache a path where no file is yet, and calibrate again");
  }
  Scales scales;
  scales.from_generated_inputs = header.ends_with(generated_mark);
  for (int number = 2; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (line.empty()) continue;
    const size_t colon = line.rfind(':');
    const auto scale =
        colon == line.npos ? std::nullopt : parse_scale(line.substr(colon + 1), text.empty());
    if (!scale) {
      fail(
          "line {} of the calibration cache is not a name, a colon and 8 hexadecimal digits: "
          "\"{}\". The cache is cut short or damaged. Delete it, and calibrate again",
          number, line.substr(0, 80));
    }
    // TensorRT also lists tensors that were all zeros, or held infinities.
    if (std::isnormal(*scale) && *scale > 0) scales[std::string(line.substr(0, colon))] = *scale;
  }
  return scales;
}

std::string calibration_cache_text(const Scales& scales, Calibration method) {
  std::string text =
      fmt::format("TRT-101303-{}{}\n",
                  method == Calibration::min_max ? "MinMaxCalibration" : "EntropyCalibration2",
                  scales.from_generated_inputs ? generated_mark : "");
  for (const auto& [name, scale] : scales) {
    if (name.find('\n') != std::string::npos) continue;  // The format cannot hold it.
    text += fmt::format("{}: {:08x}\n", name, std::bit_cast<uint32_t>(scale));
  }
  return text;
}

}  // namespace quench
