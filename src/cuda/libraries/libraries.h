#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "cuda/libraries/library.h"
#include "cuda/run/resources.h"

namespace quench::cuda {

/// cuBLASLt and cuDNN on one device, each opened on first use. Thread-safe. It must outlive the
/// tactics that call them.
class Libraries {
 public:
  explicit Libraries(std::shared_ptr<Resources> resources) : resources_(std::move(resources)) {}

  /// The library that does such tasks. Null if there is none, or it is not installed.
  const Library* library_for(const Task& task, const Log& log);

 private:
  using LazyLibrary = std::optional<std::unique_ptr<Library>>;

  std::shared_ptr<Resources> resources_;
  std::mutex mutex_;
  LazyLibrary cublaslt_;
  LazyLibrary cudnn_;
};

}  // namespace quench::cuda
