#pragma once

#include "base/log.h"
#include "cli/trtexec/options.h"

namespace quench::trtexec {

/// Sets the precisions and scales of `build`, which must have its profiles.
void choose_precisions(const Options& options, const Model& model, BuildOptions& build,
                       const Log& log);

}  // namespace quench::trtexec
