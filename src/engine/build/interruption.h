#pragma once

#include <quench/quench.h>

#include <optional>
#include <string>

#include "base/work.h"

namespace quench {

/// Gives work(options). However long one phase takes, the caller hears the latest report again
/// several times a second, and so can cancel.
template <typename Options, typename Work>
auto interruptibly(const Options& options, const Work& work) {
  if (!options.progress) return work(options);
  struct {
    std::string phase = "importing";
    int done = 0;
    int total = 0;
  } latest;
  Options heard = options;
  heard.progress = [&](std::string_view phase, int done, int total) {
    latest = {std::string(phase), done, total};
    options.progress(phase, done, total);
  };
  std::optional<decltype(work(options))> result;
  run_interruptibly([&] { options.progress(latest.phase, latest.done, latest.total); },
                    [&] { result.emplace(work(heard)); });
  return *std::move(result);
}

}  // namespace quench
