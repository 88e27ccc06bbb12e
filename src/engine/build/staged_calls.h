#pragma once

#include <memory>

#include "ir/host_program.h"
#include "runtime/device.h"

namespace quench {

/// For a program on the CPU whose plugins work only on `device`: each call of one copies its
/// operands there, and its results back.
void stage_calls_through(const std::shared_ptr<Device>& device, host::HostProgram& program);

}  // namespace quench
