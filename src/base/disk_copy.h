#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/bytes.h"

namespace quench {

/// Less than this is better kept in memory.
inline constexpr size_t worth_a_disk_copy = size_t{4} << 20U;

/// Copies the pieces into files that have no name, in TMPDIR or else /var/tmp, and maps those. The
/// system can drop the pages when it needs memory, and nothing can change them. Each copy is
/// 64-byte aligned. Gives nothing if the files cannot be written.
std::optional<std::vector<Bytes>> copy_to_disk(std::span<const Bytes> pieces);

/// Takes the pages of what copy_to_disk gave out of the process, until they are next read.
void release_pages(const Bytes& on_disk);

}  // namespace quench
