#pragma once

#include <memory>

#include "runtime/device.h"

namespace quench::cpu {

std::shared_ptr<Device> open_device();

/// Runs a schedule that has no inputs and no symbols, reading its constants where they lie.
void run_once(Schedule schedule, std::span<void* const> outputs);

}  // namespace quench::cpu
