#include "cuda/tune/tuning_record.h"

#include <fmt/core.h>

#include <charconv>
#include <cstdint>

namespace quench::cuda {
namespace {

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

std::string TuningRecord::text() const {
  return fmt::format("{}\n{}\n{:.0f}\n", generated, best, microseconds * 1000) +
         (lead > 0 ? fmt::format("{}\n", lead) : "");
}

std::optional<TuningRecord> TuningRecord::parse(std::string_view text) {
  const std::string_view generated = take_line(text);
  const std::string_view best = take_line(text);
  uint64_t nanoseconds = 0;
  if (generated.empty() || best.empty() ||
      std::from_chars(text.begin(), text.end(), nanoseconds).ec != std::errc()) {
    return std::nullopt;
  }
  TuningRecord record = {std::string(generated), std::string(best),
                         static_cast<double>(nanoseconds) / 1000};
  take_line(text);
  std::from_chars(text.begin(), text.end(), record.lead);
  return record;
}

}  // namespace quench::cuda
