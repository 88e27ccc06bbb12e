#pragma once

#include <fmt/core.h>
#include <quench/types.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace quench {

/// Where one engine's messages go. Without a sink they go to stderr, filtered by QUENCH_LOG.
class Log {
 public:
  using Sink = std::function<void(Severity, std::string_view)>;
  Log() = default;
  explicit Log(Sink sink) : sink_(std::move(sink)) {}

  void write(Severity severity, std::string_view message) const;
  /// For what is true of the machine or the process, and so of every engine. Stderr gets each such
  /// message once. A sink has seen no other engine's, so it gets them all.
  void notice(Severity severity, std::string_view message) const;

  template <typename... Args>
  void operator()(Severity severity, fmt::format_string<Args...> format, Args&&... args) const {
    write(severity, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  Sink sink_;
};

/// Spells out control characters, so that names from a model cannot drive a terminal.
std::string printable(std::string_view text);

}  // namespace quench
