#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "base/hash.h"

/// Checksums turn away nearly every mutation, but not a stranger, who can mend them.
namespace quench::fuzzing {

// See docs/plans.md.
inline constexpr size_t header_bytes = 40;
inline constexpr size_t row_bytes = 56;

template <typename T>
T read_at(std::string_view file, size_t offset) {
  T value;
  std::memcpy(&value, file.data() + offset, sizeof value);
  return value;
}

template <typename T>
void write_at(std::string& file, size_t offset, const T& value) {
  std::memcpy(file.data() + offset, &value, sizeof value);
}

inline std::string with_checksums_mended(std::string file) {
  if (file.size() < header_bytes) return file;
  const size_t table_bytes = read_at<uint32_t>(file, 12) * row_bytes;
  if (table_bytes > file.size() - header_bytes) return file;
  const std::string_view text = file;
  for (size_t row = header_bytes; row < header_bytes + table_bytes; row += row_bytes) {
    const size_t offset = std::min(read_at<uint64_t>(file, row + 8), file.size());
    write_at(file, row + 40, digest_of(text.substr(offset, read_at<uint64_t>(file, row + 16))));
  }
  write_at(file, 16, uint64_t{file.size()});
  write_at(file, 24, digest_of(text.substr(header_bytes, table_bytes)));
  return file;
}

}  // namespace quench::fuzzing
