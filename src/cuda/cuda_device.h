#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cuda/run/switches.h"
#include "runtime/device.h"

namespace quench::cuda {

/// Why no GPU can be used, or nothing if one can. Loads no CUDA library but the driver.
std::optional<std::string> unavailable_reason();
/// Whether that is so though NVIDIA's driver is installed, and the user has not hidden the GPUs.
bool is_out_of_order();

/// Of the GPU that `open_device` would take, as 86. Starts no context.
int architecture_of_gpu(std::optional<int> ordinal);

/// Binds to the current context if there is one (on that GPU, if one is named), else to the
/// primary context.
std::shared_ptr<Device> open_device(
    std::optional<int> ordinal, const Log& log,
    const Switches& switches = Switches::from_environment(),
    std::function<std::shared_ptr<void>(size_t, Stream)> allocator = {});

/// Records a CUevent of the caller's, on a device that `open_device` gave.
void record_event(const Device& device, void* event, Stream stream);

}  // namespace quench::cuda
