#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/hash.h"

/// The checksummed file layout of plans, timing caches and cache entries. See docs/plans.md.
namespace quench {

struct Section {
  uint32_t kind = 0;
  Digest key;  ///< What it means depends on the kind.
  Bytes content;
};

struct ContainerFormat {
  std::string_view magic;  ///< Eight bytes.
  std::string_view name;   ///< For messages: "plan".
  uint32_t version = 1;    ///< The one written, and the newest that can be read.
};

/// The content of a file, as pieces that share the sections' memory.
class Container {
 public:
  Container(const ContainerFormat& format, const std::vector<Section>& sections);

  void write(const std::filesystem::path& path, bool durable) const;
  std::vector<std::byte> join() const;

 private:
  std::vector<Bytes> pieces_;
};

/// The sections point into `file`, at multiples of 64 bytes. Throws Error, saying whether the file
/// is of another kind, too new, cut short or damaged.
std::vector<Section> read_container(const ContainerFormat& format, const Bytes& file);

}  // namespace quench
