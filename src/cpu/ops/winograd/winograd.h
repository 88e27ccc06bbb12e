#pragma once

#include "cpu/ops/step_list.h"

namespace quench::cpu {

/// Adds the convolution in one of Winograd's forms, if one fits it and should be faster than the
/// plain product at the typical sizes. Returns whether it did.
bool add_winograd(StepList& steps, const ConvTask& task, const Body& body);

}  // namespace quench::cpu
