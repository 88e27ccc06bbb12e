#pragma once

#include <fmt/core.h>
#include <quench/types.h>

#include <utility>

namespace quench {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// For what only a fault in Quench can make false. Stays on in release builds.
inline void ensure(bool condition, const char* expectation) {
  if (!condition) fail("internal error: expected that {}. Please report this", expectation);
}

}  // namespace quench
