#pragma once

#include <memory>

#include "runtime/device.h"

namespace quench::cpu {

std::shared_ptr<Device> open_device();

}  // namespace quench::cpu
