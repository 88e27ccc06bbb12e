#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

/// Work that needs a Python package, in a process of its own.
namespace quench::cli {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// Runs the Python that QUENCH_PYTHON names or else `python3`, and waits for it. What it prints
/// goes to stderr, so that stdout holds only the result. `package` is for the message.
void run_python(std::vector<std::string> arguments, std::string_view package);

}  // namespace quench::cli
