#pragma once

#include <quench/quench.h>

#include <memory>

#include "runtime/device.h"

namespace quench {

/// By `device` and `gpu_allocator`.
std::shared_ptr<Device> open_named_device(const LoadOptions& options);

}  // namespace quench
