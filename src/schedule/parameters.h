#pragma once

#include "schedule/schedule.h"

namespace quench {

/// Like layers of a quantized model differ only in their scales. This turns the factors that differ
/// into parameters, so that those layers share their kernels and are tuned once.
void parameterise_factors(Schedule& schedule);

}  // namespace quench
