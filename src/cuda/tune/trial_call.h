#pragma once

#include <vector>

#include "cuda/run/compiled.h"
#include "runtime/device.h"

namespace quench::cuda {

/// Made-up inputs, and room for the outputs, to time a whole program with.
class TrialCall {
 public:
  TrialCall(const Compiled& compiled, const Point& point);

  CUstream stream() const { return stream_.get(); }
  Call call() const { return {point_, inputs_, outputs_, stream()}; }

 private:
  const Point& point_;
  Owned<CUstream> stream_;
  std::vector<DeviceMemory> memory_;
  std::vector<void*> inputs_;
  std::vector<void*> outputs_;
};

}  // namespace quench::cuda
