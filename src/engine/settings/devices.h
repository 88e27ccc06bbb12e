#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/device.h"

namespace quench {

/// What the name of a device asks for, with QUENCH_DEVICE taken into account.
struct DeviceChoice {
  enum class Kind : std::uint8_t { automatic, cpu, gpu };
  Kind kind = Kind::automatic;
  std::optional<int> ordinal;
  std::string name;
  std::string_view source;  ///< For messages: " (from QUENCH_DEVICE)", or empty.
};

/// Throws Error if it names no device.
DeviceChoice parse_device(std::string_view name);

/// By `device` and `gpu_allocator`.
std::shared_ptr<Device> open_named_device(const LoadOptions& options);

}  // namespace quench
