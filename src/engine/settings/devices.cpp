#include "engine/settings/devices.h"

#include <quench/devices.h>

#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "cpu/cpu_device.h"
#include "cuda/cuda_device.h"
#include "engine/settings/names.h"

namespace quench {
namespace {

std::optional<int> gpu_number(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (!name.starts_with(prefix)) return std::nullopt;
  int number = -1;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + prefix.size(), end, number).ptr != end || number < 0) return {};
  return number;
}

/// Empty if QUENCH_DEVICE is not set.
std::string_view device_in_environment() {
  const char* setting = std::getenv("QUENCH_DEVICE");
  return setting != nullptr ? setting : "";
}

}  // namespace

std::optional<std::string> cpu_fallback_reason() {
  return device_in_environment().empty() ? cuda::unavailable_reason() : std::nullopt;
}

std::shared_ptr<Device> open_named_device(const LoadOptions& options) {
  const Log log(options.log);
  std::string choice = lower_case(options.device);
  const std::string_view setting = device_in_environment();
  const bool from_environment = choice == "auto" && !setting.empty();
  if (from_environment) choice = lower_case(setting);
  const std::string_view source = from_environment ? " (from QUENCH_DEVICE)" : "";

  if (choice == "cpu") {
    log.notice(from_environment ? Severity::info : Severity::verbose,
               fmt::format("using the CPU, as asked{}", source));
    return cpu::open_device();
  }
  const std::optional<int> number = gpu_number(choice);
  if (!number && choice != "cuda" && choice != "auto") {
    fail("\"{}\"{} is not a device. Use auto, cpu, cuda or cuda:N", choice, source);
  }
  const std::optional<std::string> obstacle = cuda::unavailable_reason();
  if (!obstacle) {
    return cuda::open_device(number, log, cuda::Switches::from_environment(),
                             options.gpu_allocator);
  }
  if (choice != "auto") {
    fail("cannot use the device \"{}\"{}: {}. The device \"cpu\" needs no GPU", choice, source,
         *obstacle);
  }
  log.notice(Severity::info, "using the CPU, as there is no usable GPU: " + *obstacle);
  return cpu::open_device();
}

}  // namespace quench
