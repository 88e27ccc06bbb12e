#include "cli/files.h"

#include <quench/accuracy.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "engine/plan/plan.h"

namespace quench::cli {
namespace {

namespace fs = std::filesystem;

bool is_model(const fs::path& path) {
  try {
    return !Model::read(path).outputs().empty();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void add_output(FileUses& files, const fs::path& path, std::string_view role) {
  std::error_code absent;
  if (path.empty() || fs::is_other(path, absent)) return;
  files.writes(path, role);
  if (fs::is_directory(path, absent)) {
    fail("{} \"{}\" is a folder. Name a file", role, path.string());
  }
  const fs::path folder = follow_links(path).parent_path();
  if (!fs::is_directory(folder, absent) ||
      !fs::is_directory(fs::absolute(path).parent_path(), absent)) {
    fail("there is no folder \"{}\" to write to", folder.string());
  }
  if (access(folder.c_str(), W_OK) != 0) {
    fail("cannot write \"{}\": its folder is not writable", path.string());
  }
}

std::optional<TimingCache> read_timing_cache(const fs::path& path, const Log& log) {
  if (!fs::exists(path)) return TimingCache();
  const Bytes file = map_file(path);
  if (!starts_as_timing_cache(file)) {
    if (Engine::is_plan(path) || is_model(path)) {
      fail("\"{}\" is a {}, not a timing cache. Give the cache a path of its own", path.string(),
           Engine::is_plan(path) ? "plan" : "model");
    }
    log(Severity::warning,
        "\"{}\" is not a Quench timing cache, so it is neither used nor replaced. Remove it, or "
        "give the cache a path of its own",
        path.string());
    return std::nullopt;
  }
  try {
    return TimingCache::deserialize({file.data(), file.size()});
  } catch (const Error& error) {
    log(Severity::warning, "starting \"{}\" afresh: {}", path.string(), error.what());
    return TimingCache();
  }
}

void write_timing_cache(const fs::path& path, const TimingCache& cache) {
  const std::vector<std::byte> bytes = cache.serialize();
  write_file(path, std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
}

Scales read_calibration_cache(const fs::path& path) {
  const Bytes file = read_file(path);
  try {
    return parse_calibration_cache(file.text());
  } catch (const Error& error) {
    fail("cannot use \"{}\": {}", path.string(), error.what());
  }
}

}  // namespace quench::cli
