#include "cuda/driver/driver.h"

#include <cstdlib>

#include "base/error.h"

namespace quench::cuda {
namespace {

constexpr int oldest_driver = 12000;

std::string describe(const Driver& api, CUresult result) {
  const char* name = "unknown";
  const char* text = "an unknown error";
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return fmt::format("error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", text, name);
}

struct Startup {
  std::optional<Driver> api;
  std::optional<std::string> problem;
  bool is_by_design = false;
};

std::string_view remedy_for(CUresult failure_to_start) {
  if (failure_to_start == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) {
    return "Its library and its kernel module differ, as after an update. Restart the machine";
  }
  if (failure_to_start == CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE) {
    return "Remove the package cuda-compat, or take its folder off the library path";
  }
  return "See whether nvidia-smi works here; a container needs --gpus";
}

Startup start() {
  const SharedLibrary* library = driver_library();
  // A toolkit's stub of the library gives no version.
  if (library == nullptr || driver_version() == 0) {
    return {{}, "NVIDIA's driver (libcuda.so.1) is not installed", true};
  }
  if (driver_version() < oldest_driver) {
    return {{},
            fmt::format("NVIDIA's driver is for CUDA {}, and Quench needs 12.0. Install driver 525 "
                        "or later",
                        cuda_release(driver_version()))};
  }
  Driver api{*library};
  const CUresult result = api.cuInit(0);
  if (result == CUDA_SUCCESS) return {std::move(api), {}};
  if (result == CUDA_ERROR_NO_DEVICE && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) {
    return {{}, "CUDA_VISIBLE_DEVICES leaves no GPU visible", true};
  }
  return {{},
          fmt::format("NVIDIA's driver did not start: {}. {}", describe(api, result),
                      remedy_for(result))};
}

const Startup& startup() {
  // Never destroyed: the destructors of other statics may still call the driver.
  static const Startup* const state = new Startup(start());
  return *state;
}

}  // namespace

const std::optional<std::string>& driver_problem() { return startup().problem; }

bool lacks_gpu_by_design() { return startup().is_by_design; }

const Driver& driver() {
  const Startup& state = startup();
  if (!state.api) fail("cannot use a GPU: {}", state.problem.value_or(""));
  return *state.api;
}

void fail_with(CUresult result, std::string_view action) {
  fail("CUDA could not {}: {}{}", action, describe(driver(), result),
       result == CUDA_ERROR_OUT_OF_MEMORY ? ". Free some GPU memory" : "");
}

}  // namespace quench::cuda
