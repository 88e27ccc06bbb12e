#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "cuda/cuda_device.h"
#include "cuda/instruments.h"
#include "cuda/libraries/library.h"
#include "cuda/weights.h"

namespace quench::cuda {

/// What a device and its programs share. Thread-safe. What is dear is made on first use.
class Resources {
 public:
  Resources(Context context, Switches switches)
      : context(std::move(context)), switches(std::move(switches)) {}

  const Instruments& instruments();
  /// The library that does such tasks. Null if there is none, or it is not installed.
  const Library* library_for(const Task& task, const Log& log);

  const Context context;
  const Switches switches;
  WeightStore weights{context};

 private:
  using LazyLibrary = std::optional<std::unique_ptr<Library>>;

  std::mutex mutex_;
  std::optional<Instruments> instruments_;
  LazyLibrary cublaslt_;
  LazyLibrary cudnn_;
};

}  // namespace quench::cuda
