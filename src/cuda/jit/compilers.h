#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "cuda/codegen/kernel.h"

namespace quench::cuda {

/// Compiles kernels for many threads at once. NVRTC holds a lock of the whole process while it
/// parses, which is a sixth of its time. So beyond a few, each thread gets a helper process.
class Compilers {
 public:
  /// `helper` is the program quench-nvrtc. Without it, all is compiled in this process.
  explicit Compilers(std::filesystem::path helper = installed_helper(), int threads_here = 3);
  ~Compilers();

  /// As `compile_kernel`.
  Bytes compile(const std::string& source, const Gpu& gpu);
  /// How many kernels the helpers have compiled.
  int helped() const { return helped_; }

 private:
  class Helper;

  /// Beside the library or program that holds this code.
  static std::filesystem::path installed_helper();
  std::optional<Bytes> ask_a_helper(const std::string& source, const Gpu& gpu);

  std::filesystem::path helper_;
  int threads_here_;
  std::atomic<int> busy_here_ = 0;
  std::atomic<bool> helpers_work_ = true;
  std::atomic<int> helped_ = 0;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Helper>> idle_;
};

/// A helper's whole life: compiles what arrives on the socket, until that closes or anything fails.
void serve_compilations(int socket);

}  // namespace quench::cuda
