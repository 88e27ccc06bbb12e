#include "base/file_uses.h"

#include <sys/stat.h>

#include <optional>

#include "base/error.h"
#include "base/files.h"

namespace quench {
namespace {

namespace fs = std::filesystem;

/// The inode of the file or, if that does not exist yet, of a folder with the way down from it.
/// Nothing for a device or a pipe, where a write replaces nothing.
std::optional<std::string> identity_of(const fs::path& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_other(path, ignored)) return std::nullopt;
  const fs::path file = follow_links(path);
  fs::path existing = file;
  struct stat status {};
  while (stat(existing.c_str(), &status) != 0 && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  return fmt::format("{}:{}{}", status.st_dev, status.st_ino,
                     file.native().substr(existing.native().size()));
}

}  // namespace

void FileUses::reads(const fs::path& path, std::string_view role) {
  add({path, std::string(role), false});
}

void FileUses::writes(const fs::path& path, std::string_view role) {
  add({path, std::string(role), true});
}

void FileUses::add(const Use& use) {
  const std::optional<std::string> identity = identity_of(use.path);
  if (!identity) return;
  const auto [entry, is_new] = by_identity_.emplace(*identity, use);
  const Use& earlier = entry->second;
  if (is_new || (!use.writes && !earlier.writes)) return;
  if (use.writes && earlier.writes) {
    fail("{} and {} are both \"{}\". Give them different names", earlier.role, use.role,
         use.path.string());
  }
  const Use& written = use.writes ? use : earlier;
  const Use& read = use.writes ? earlier : use;
  fail("{} \"{}\" would overwrite {} \"{}\". Write it elsewhere", written.role,
       written.path.string(), read.role, read.path.string());
}

}  // namespace quench
