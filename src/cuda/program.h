#pragma once

#include <memory>

#include "cuda/libraries/libraries.h"
#include "runtime/device.h"

namespace quench::cuda {

/// Tunes and compiles the regions, and uploads the weights.
std::unique_ptr<Program> compile_program(const Schedule& schedule, const CompileOptions& options,
                                         std::shared_ptr<Resources> resources,
                                         std::shared_ptr<Libraries> libraries);

}  // namespace quench::cuda
