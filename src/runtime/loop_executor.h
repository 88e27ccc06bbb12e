#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"

namespace quench {

/// Consecutive trips of a loop whose body is one program, and whose shapes stay the same.
/// The Call that goes with them is the first trip's. The pointers are the device's.
struct Trips {
  /// An output that is the next trip's input. When the trips are over, the input's memory has it.
  struct Carry {
    size_t input = 0;
    size_t output = 0;
    size_t bytes = 0;
  };
  /// An output that each trip writes `pitch` bytes, a multiple of 16, further on.
  struct Layer {
    size_t output = 0;
    size_t pitch = 0;
  };
  /// A symbol that each trip adds to, as it does to the counter. No size depends on it either.
  struct Count {
    int symbol = 0;
    int64_t step = 0;
    Range range;
  };
  struct Progress {
    int64_t next = 0;     ///< The number of the first trip that was not made.
    int64_t goes_on = 0;  ///< 0 if a condition has ended the loop.
  };

  int counter = 0;  ///< The symbol that numbers them. No size depends on it.
  Range counter_range;
  int64_t end = 0;  ///< Greater than the first trip's number, and than the last one's.
  std::vector<Carry> carries;
  std::vector<Layer> layers;
  std::vector<Count> counts;         ///< No more than there are layers.
  const int64_t* enters = nullptr;   ///< If set, and 0 there, no trip is made.
  const int64_t* goes_on = nullptr;  ///< If set, an output. A trip that gives 0 is the last.
  Progress* progress = nullptr;      ///< Written when they are over.

  bool depend_on_data() const { return enters != nullptr || goes_on != nullptr; }
};

/// An Executor for a loop's body, which goes from trip to trip without its caller.
class LoopExecutor {
 public:
  virtual ~LoopExecutor() = default;
  /// On a GPU this only enqueues. Gives false, having done nothing, if the device cannot do it.
  virtual bool run(const Call& call, const Trips& trips) = 0;
  virtual size_t memory_bytes() const = 0;
};

/// For a device whose memory is the host's, and whose work is done when a call returns.
std::unique_ptr<LoopExecutor> loop_on_host(std::unique_ptr<Executor> body);

}  // namespace quench
