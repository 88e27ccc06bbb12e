#pragma once

#include <quench/quench.h>

#include "tensorrt/config.h"
#include "tensorrt/engine.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

/// `setting` gives what a config does not: the device, the log and the cache folder.
CudaEngine build_engine(const Network& network, const BuilderConfig& config,
                        const LoadOptions& setting);

}  // namespace quench::tensorrt
