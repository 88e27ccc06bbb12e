#include "runtime/cache.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "runtime/container.h"

namespace quench {
namespace {

namespace fs = std::filesystem;

constexpr ContainerFormat entry_format = {"QUENCHCE", "cache entry", 1};
constexpr std::string_view entry_extension = ".quench-cache";

fs::path entry_path(const fs::path& folder, const Cache::Key& key) {
  return folder /
         fmt::format("{}-{}{}", static_cast<int>(key.first), key.second.hex(), entry_extension);
}

/// Even the smallest file takes a block.
size_t size_on_disk(size_t size) { return (size / 4096 + 1) * 4096; }

/// Removes the longest unused entries until the rest fit in `limit`, and what killed processes left
/// half written. Other processes may be doing the same, so a file that has vanished is no fault.
void trim(const fs::path& folder, size_t limit) {
  struct Entry {
    fs::file_time_type used;
    size_t size;
    fs::path path;
  };
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(24);
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error); file != end(file); file.increment(error)) {
    const fs::file_time_type used = file->last_write_time(error);
    if (error) continue;
    if (is_unfinished_write(file->path()) && used < long_ago) fs::remove(file->path(), error);
    if (file->path().extension() != entry_extension) continue;
    const size_t size = file->file_size(error);
    if (!error) entries.push_back({used, size_on_disk(size), file->path()});
  }

  std::ranges::sort(entries, std::greater{}, &Entry::used);
  size_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.size;
    if (total > limit) fs::remove(entry.path, error);
  }
}

}  // namespace

Cache::Cache(fs::path folder, Log log, size_t folder_limit)
    : folder_(std::move(folder)),
      log_(std::move(log)),
      folder_limit_(folder_limit),
      written_since_trim_(folder_limit) {}

std::optional<Bytes> Cache::find(Kind kind, const Digest& key) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto entry = entries_.find({kind, key}); entry != entries_.end())
      return entry->second;
  }
  return find_in_folder({kind, key});
}

void Cache::store(Kind kind, const Digest& key, const Bytes& value, bool keep) {
  {
    const std::lock_guard lock(mutex_);
    // What came with a plan stays out of the folder, which other engines trust.
    const auto entry = entries_.find({kind, key});
    if (entry != entries_.end() && entry->second.text() == value.text()) return;
    if (keep) entries_[{kind, key}] = value;
  }
  store_in_folder({kind, key}, value);
}

void Cache::preload(const Entries& entries) {
  const std::lock_guard lock(mutex_);
  entries_.insert(entries.begin(), entries.end());
}

Cache::Entries Cache::entries() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

std::optional<Bytes> Cache::find_in_folder(const Key& key) const {
  const fs::path path = entry_path(folder_, key);
  std::error_code ignored;
  if (folder_.empty() || !fs::is_regular_file(path, ignored)) return std::nullopt;
  Bytes file;
  try {
    file = read_file(path);
  } catch (const Error&) {
    return std::nullopt;  // Another process has just removed it, or it is another user's.
  }
  try {
    const std::vector<Section> sections = read_container(entry_format, file);
    if (sections.size() != 1 || sections[0].key != key.second) fail("it holds another entry");
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return sections[0].content;
  } catch (const Error& error) {
    log_(Severity::warning, "rebuilding \"{}\": {}", path.string(), error.what());
    fs::remove(path, ignored);
    return std::nullopt;
  }
}

void Cache::store_in_folder(const Key& key, const Bytes& value) {
  if (folder_.empty() || !writable_) return;
  if (const auto stored = find_in_folder(key); stored && stored->text() == value.text()) return;
  try {
    make_folder(folder_);
    const Section section = {static_cast<uint32_t>(key.first), key.second, value};
    Container(entry_format, {section}).write(entry_path(folder_, key), false);
  } catch (const Error& error) {
    if (writable_.exchange(false)) {
      log_.notice(
          Severity::warning,
          fmt::format(
              "{}. Going on without storing to the cache; QUENCH_CACHE names another folder",
              error.what()));
    }
    return;
  }
  // Listing the folder is slow, so it is done now and then, leaving room for the writes between.
  const size_t slack = folder_limit_ / 8;
  written_since_trim_ += size_on_disk(value.size());
  if (written_since_trim_ > slack) {
    written_since_trim_ = 0;
    trim(folder_, folder_limit_ - slack);
  }
}

}  // namespace quench
