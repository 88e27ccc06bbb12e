#include "base/log.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "base/fork.h"

namespace quench {
namespace {

constexpr std::array<std::string_view, 4> severity_names = {"error", "warning", "info", "verbose"};

Severity stderr_threshold() {
  const char* setting = std::getenv("QUENCH_LOG");
  if (setting == nullptr) return Severity::info;
  const auto* name = std::find(severity_names.begin(), severity_names.end(), setting);
  if (name == severity_names.end()) return Severity::info;
  return static_cast<Severity>(name - severity_names.begin());
}

bool is_new(std::string_view notice) {
  struct Said {
    ForkSafeMutex mutex;
    std::set<std::string> notices;
  };
  static auto* const said = new Said;  // Never destroyed, as threads may log during exit.
  const std::scoped_lock lock(said->mutex);
  return said->notices.emplace(notice).second;
}

}  // namespace

void Log::write(Severity severity, std::string_view message) const {
  if (sink_) return sink_(severity, message);
  if (severity > stderr_threshold()) return;
  const std::string label = severity <= Severity::warning
                                ? fmt::format("{}: ", severity_names[static_cast<size_t>(severity)])
                                : "";
  std::fputs(fmt::format("quench: {}{}\n", label, printable(message)).c_str(), stderr);
}

void Log::notice(Severity severity, std::string_view message) const {
  if (sink_ || (severity <= stderr_threshold() && is_new(message))) write(severity, message);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    // U+0080 to U+009F are controls too.
    if (code >= 0x80 && code < 0xa0 && result.ends_with('\xc2')) {
      result.pop_back();
      result += fmt::format("\\u{:04x}", code);
    } else if ((code < 0x20 && letter != '\n' && letter != '\t') || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result;
}

}  // namespace quench
