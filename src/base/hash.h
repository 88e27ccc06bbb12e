#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace quench {

/// A 128-bit content hash (XXH3).
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it sees the 0 of the generated comparison.
  auto operator<=>(const Digest&) const = default;
  std::string hex() const;
};

Digest digest_of(std::string_view content);

/// For hash tables; not stable between releases.
inline uint64_t mix_hash(uint64_t seed, uint64_t value) {
  const uint64_t mixed = (seed ^ value) * 0x9e3779b97f4a7c15ULL + (seed << 6U);
  return mixed ^ (mixed >> 29U);
}

}  // namespace quench
