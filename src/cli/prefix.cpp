#include <filesystem>

#include "base/error.h"
#include "cli/commands.h"
#include "cuda/driver/shared_library.h"

namespace quench::cli {

void prefix_command(std::optional<int> tensorrt_release) {
  // This code is in the Python module, beside the wheel's SDK, or else in the SDK's bin/quench.
  const std::filesystem::path here = std::filesystem::canonical(cuda::own_file()).parent_path();
  std::filesystem::path prefix = exists(here / "sdk") ? here / "sdk" : here.parent_path();
  if (!exists(prefix / "lib/quench")) {
    fail("this `quench` is not an installed one. Install it with pip, or with cmake --install");
  }
  if (tensorrt_release) prefix /= fmt::format("lib/quench/tensorrt-{}", *tensorrt_release);
  fmt::print("{}\n", prefix.string());
}

}  // namespace quench::cli
