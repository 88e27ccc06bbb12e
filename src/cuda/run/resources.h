#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "cuda/run/instruments.h"
#include "cuda/run/switches.h"
#include "cuda/run/weights.h"

namespace quench::cuda {

/// What a device and its programs share. Thread-safe. The instruments are made on first use.
class Resources {
 public:
  Resources(Context context, Switches switches)
      : context(std::move(context)), switches(std::move(switches)) {}

  const Instruments& instruments();

  const Context context;
  const Switches switches;
  WeightStore weights{context};

 private:
  std::mutex mutex_;
  std::optional<Instruments> instruments_;
};

}  // namespace quench::cuda
