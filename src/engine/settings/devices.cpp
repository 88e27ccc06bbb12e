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

bool is_gpu_out_of_order() { return cuda::is_out_of_order(); }

std::optional<int> gpu_architecture() {
  const DeviceChoice choice = parse_device("auto");
  if (choice.kind == DeviceChoice::Kind::cpu || cuda::unavailable_reason()) return std::nullopt;
  return cuda::architecture_of_gpu(choice.ordinal);
}

DeviceChoice parse_device(std::string_view name) {
  DeviceChoice choice = {.name = lower_case(name)};
  if (choice.name == "auto" && !device_in_environment().empty()) {
    choice.name = lower_case(device_in_environment());
    choice.source = " (from QUENCH_DEVICE)";
  }
  choice.ordinal = gpu_number(choice.name);
  if (choice.name == "cpu") {
    choice.kind = DeviceChoice::Kind::cpu;
  } else if (choice.name == "cuda" || choice.ordinal) {
    choice.kind = DeviceChoice::Kind::gpu;
  } else if (choice.name != "auto") {
    fail("\"{}\"{} is not a device. Use auto, cpu, cuda or cuda:N", choice.name, choice.source);
  }
  return choice;
}

std::shared_ptr<Device> open_named_device(const LoadOptions& options) {
  const Log log(options.log);
  const DeviceChoice choice = parse_device(options.device);
  if (choice.kind == DeviceChoice::Kind::cpu) {
    log.notice(choice.source.empty() ? Severity::verbose : Severity::info,
               fmt::format("using the CPU, as asked{}", choice.source));
    return cpu::open_device();
  }
  const std::optional<std::string> obstacle = cuda::unavailable_reason();
  if (!obstacle) {
    return cuda::open_device(choice.ordinal, log, cuda::Switches::from_environment(),
                             options.gpu_allocator);
  }
  if (choice.kind == DeviceChoice::Kind::gpu) {
    fail("cannot use the device \"{}\"{}: {}. The device \"cpu\" needs no GPU", choice.name,
         choice.source, *obstacle);
  }
  log.notice(cuda::is_out_of_order() ? Severity::warning : Severity::info,
             "using the CPU, as there is no usable GPU: " + *obstacle);
  return cpu::open_device();
}

}  // namespace quench
