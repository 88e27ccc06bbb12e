#pragma once

#include "cpu/ops/step_list.h"

namespace quench::cpu {

/// For a task with packed weights.
void add_packed_matmul(StepList& steps, const MatMulTask& task, const Body& body);

}  // namespace quench::cpu
