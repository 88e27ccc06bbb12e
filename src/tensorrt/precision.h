#pragma once

#include <quench/quench.h>

#include "tensorrt/config.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

/// Sets the precisions and scales that the config's flags and the layers' constraints mean. `model`
/// is the network's, and `options` must have their profiles.
void choose_precisions(const Network& network, const BuilderConfig& config, const Model& model,
                       BuildOptions& options);

}  // namespace quench::tensorrt
