#pragma once

#include <memory>
#include <string_view>

#include "runtime/device.h"

namespace quench {

/// See LoadOptions::device.
std::shared_ptr<Device> open_named_device(std::string_view name, const Log& log);

}  // namespace quench
