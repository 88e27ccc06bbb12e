#pragma once

#include <quench/types.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace quench {

/// Host code from outside Quench that puts its own work on a stream, as a plugin does. It is used
/// by one thread at a time, and throws Error. On the CPU its addresses are of host memory.
class DeviceFunction {
 public:
  virtual ~DeviceFunction() = default;

  /// Comes before every run, with the shapes of the inputs and then of the outputs. Gives the bytes
  /// of workspace that the run needs.
  virtual size_t set_shapes(std::span<const Dims> shapes) = 0;
  virtual void enqueue(std::span<const void* const> inputs, std::span<void* const> outputs,
                       void* workspace, Stream stream) = 0;
};

/// Makes one for each context. Any thread may call it.
using DeviceFunctionFactory = std::function<std::unique_ptr<DeviceFunction>()>;

}  // namespace quench
