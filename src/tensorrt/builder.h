#pragma once

#include <quench/quench.h>

#include "tensorrt/config.h"
#include "tensorrt/engine.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

/// Throws Error for what no profile could cure.
void check_network(const Network& network);

/// `setting` gives what a config does not: the device, the log and the cache folder.
CudaEngine build_engine(const Network& network, const BuilderConfig& given,
                        const LoadOptions& setting);

}  // namespace quench::tensorrt
