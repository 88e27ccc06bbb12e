#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace quench::cuda {

/// What the cache keeps of a tuned region: a line of text for each member.
struct TuningRecord {
  std::string generated;  ///< The name of the fastest generated tactic.
  std::string best;       ///< The same, unless a library was faster.
  double microseconds = 0;
  int lead = 0;  ///< As Tactic::lead. Left out if 0.

  std::string text() const;
  /// Nothing if the text is malformed.
  static std::optional<TuningRecord> parse(std::string_view text);
};

}  // namespace quench::cuda
