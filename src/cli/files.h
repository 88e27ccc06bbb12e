#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <optional>
#include <string_view>

#include "base/file_uses.h"
#include "base/log.h"

/// What `quench` and `trtexec` share about the files that their flags name.
namespace quench::cli {

/// FileUses::writes, which also refuses now what could not be written once the work is done.
void add_output(FileUses& files, const std::filesystem::path& path, std::string_view role);

/// A missing file gives an empty cache; so does a damaged one, with a warning. A file of another
/// kind must not be written back: it gives no cache and a warning, or Error for a model or a plan.
std::optional<TimingCache> read_timing_cache(const std::filesystem::path& path, const Log& log);
void write_timing_cache(const std::filesystem::path& path, const TimingCache& cache);

Scales read_calibration_cache(const std::filesystem::path& path);

}  // namespace quench::cli
