#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "base/bytes.h"
#include "base/fork.h"
#include "base/hash.h"
#include "base/log.h"

namespace quench {

/// What was learned while building, keyed by content: a key covers everything that its value
/// depends on (source, device, library versions), so entries never go stale, only unused.
/// Thread-safe. Lookups try memory first and then the folder, which processes may share.
class Cache {
 public:
  enum class Kind : std::uint8_t { tactic = 1, kernel = 2 };
  using Key = std::pair<Kind, Digest>;
  using Entries = std::map<Key, Bytes>;

  /// An empty path means no folder. Beyond `folder_limit` bytes, the longest unused files go.
  explicit Cache(std::filesystem::path folder = {}, Log log = {},
                 size_t folder_limit = size_t{1} << 30U);

  std::optional<Bytes> find(Kind kind, const Digest& key);
  /// With `keep` false the entry goes to the folder alone: for kernels that may lose in tuning.
  void store(Kind kind, const Digest& key, const Bytes& value, bool keep = true);
  /// Adds entries from a plan or a timing cache to memory. Those already there win.
  void preload(const Entries& entries);
  /// What is in memory, and so goes into a plan: all that was preloaded or stored to keep.
  /// An entry found in the folder joins it only when it is stored again.
  Entries entries() const;

 private:
  std::optional<Bytes> find_in_folder(const Key& key) const;
  void store_in_folder(const Key& key, const Bytes& value);

  std::filesystem::path folder_;
  Log log_;
  size_t folder_limit_;
  std::atomic<size_t> written_since_trim_;
  std::atomic<bool> writable_ = true;
  mutable ForkSafeMutex mutex_;
  Entries entries_;
};

}  // namespace quench
