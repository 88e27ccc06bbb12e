#pragma once

#include <quench/quench.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/log.h"
#include "ir/graph.h"

namespace quench {

/// What the outside sees of compiling one variant: progress, and the dumped files.
class Monitor {
 public:
  using Progress = decltype(LoadOptions::progress);

  /// The files go to `dump_folder`/`variant`, or nowhere if `dump_folder` is empty.
  Monitor(std::string variant, Log log, Progress progress,
          const std::filesystem::path& dump_folder);

  const Log& log() const { return log_; }
  bool dumps() const { return !folder_.empty(); }

  /// Tells the caller, who may cancel by throwing. Now and then it also tells the log.
  void report(std::string_view phase, int done, int total);
  /// Later files go to a folder of that part's own.
  void begin_part(size_t part);
  void graph_changed(std::string_view stage, const Graph& graph);
  void dump(std::string_view file_name, std::string_view text) const;

 private:
  using Clock = std::chrono::steady_clock;

  std::string variant_;
  Log log_;
  Progress progress_;
  std::filesystem::path variant_folder_;
  std::filesystem::path folder_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point last_logged_ = started_;
  int stages_ = 0;
};

}  // namespace quench
