#include "engine/build/monitor.h"

#include "base/files.h"
#include "ir/text.h"
#include "ir/verify.h"

namespace quench {

Monitor::Monitor(std::string variant, Log log, Progress progress,
                 const std::filesystem::path& dump_folder)
    : variant_(std::move(variant)), log_(std::move(log)), progress_(std::move(progress)) {
  if (dump_folder.empty()) return;
  folder_ = variant_folder_ = dump_folder / variant_;
  make_folder(folder_);
}

void Monitor::report(std::string_view phase, int done, int total) {
  if (progress_) progress_(phase, done, total);
  const Clock::time_point now = Clock::now();
  if (now - last_logged_ < std::chrono::seconds(2)) return;
  last_logged_ = now;
  log_(Severity::info, "building ({}, {:.0f} s): {}{}", variant_,
       std::chrono::duration<double>(now - started_).count(), phase,
       total > 0 ? fmt::format(" {}/{}", done, total) : "");
}

void Monitor::begin_part(size_t part) {
  stages_ = 0;
  if (!dumps()) return;
  folder_ = variant_folder_ / fmt::format("part-{}", part);
  make_folder(folder_);
}

void Monitor::graph_changed(std::string_view stage, const Graph& graph) {
  if (dumps()) {
    dump(fmt::format("{:02}-{}.txt", stages_, stage), to_string(graph));
    verify(graph);
  }
  report("optimising", stages_++, 0);
}

void Monitor::dump(std::string_view file_name, std::string_view text) const {
  write_file(folder_ / safe_file_name(file_name), text);
}

}  // namespace quench
