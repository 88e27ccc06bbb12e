#pragma once

#include "cpu/ops/step_list.h"

namespace quench::cpu {

/// Adds the convolution if each channel of its result needs one channel alone. Returns whether it
/// did.
bool add_depthwise(StepList& steps, const ConvTask& task, const Body& body);

}  // namespace quench::cpu
