#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace quench {

/// The files that one command reads and writes, to be listed before its work starts. Throws Error
/// as soon as a file to be written has a second use, under any name or link. A `role` is for the
/// message: "the model". Empty paths, devices and pipes are passed over.
class FileUses {
 public:
  void reads(const std::filesystem::path& path, std::string_view role);
  void writes(const std::filesystem::path& path, std::string_view role);

 private:
  struct Use {
    std::filesystem::path path;
    std::string role;
    bool writes = false;
  };

  void add(const Use& use);

  std::map<std::string, Use> by_identity_;
};

}  // namespace quench
