#include "cuda/driver/driver.h"

#include "base/error.h"

namespace quench::cuda {
namespace {

constexpr int oldest_driver = 12030;  // The first whose graphs have programmatic edges.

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
};

Startup start() {
  const SharedLibrary* library = driver_library();
  if (library == nullptr) return {{}, "NVIDIA's driver (libcuda.so.1) is not installed"};
  if (const int version = driver_version(); version < oldest_driver) {
    return {{},
            fmt::format("NVIDIA's driver is for CUDA {}.{}, and Quench needs 12.3 (driver 545) or "
                        "later",
                        version / 1000, version % 1000 / 10)};
  }
  Driver api{*library};
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    return {{}, "NVIDIA's driver did not start: " + describe(api, result)};
  }
  return {std::move(api), {}};
}

const Startup& startup() {
  // Never destroyed: the destructors of other statics may still call the driver.
  static const Startup* const state = new Startup(start());
  return *state;
}

}  // namespace

const std::optional<std::string>& driver_problem() { return startup().problem; }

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
