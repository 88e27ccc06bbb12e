#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quench::cuda {

/// A library opened at run time. It stays loaded: NVIDIA's libraries do not survive unloading.
class SharedLibrary {
 public:
  /// Opens one of `sonames`, best first. One that the process has loaded wins, so that two
  /// versions never meet; next come NVIDIA's Python wheels, and last the system's. Those that
  /// `suits` turns down are passed over.
  static std::optional<SharedLibrary> open(
      const std::vector<std::string>& sonames,
      const std::function<bool(const SharedLibrary&)>& suits = {});

  /// Null if the library has no such function.
  void* find(const char* name) const;
  /// Throws Error if the library has no such function.
  void* require(const char* name) const;

  const std::string& path() const { return path_; }
  void* handle() const { return handle_; }

 private:
  explicit SharedLibrary(void* handle);

  void* handle_;
  std::string path_;
};

/// The library or program that holds this code.
std::filesystem::path own_file();

/// NVIDIA's driver library, or null.
const SharedLibrary* driver_library();
/// 12080 for a driver of CUDA 12.8, and 0 without one.
int driver_version();
/// 12080 gives "12.8".
std::string cuda_release(int version);

/// "libnvrtc" gives "libnvrtc.so.13" and "libnvrtc.so.12", less what is too new for the driver.
std::vector<std::string> toolkit_sonames(std::string_view stem);
/// The newest CUDA whose libraries both Quench and the driver can use: 12 or 13.
int toolkit_major();
/// The command that installs all the libraries of CUDA 12 or 13.
std::string install_command(int major);

}  // namespace quench::cuda

#define QUENCH_QUOTE(name) #name

/// Declares a member of a function table, found in the table's `library`. Vendor headers rename
/// functions with macros (cuMemAlloc is cuMemAlloc_v2), so the name is expanded before quoting.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name.
#define QUENCH_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.require(QUENCH_QUOTE(name)))
// NOLINTEND(bugprone-macro-parentheses)
