#pragma once

#include "cpu/step/weights.h"
#include "runtime/device.h"

namespace quench::cpu {

std::unique_ptr<Program> compile_program(Schedule schedule, const CompileOptions& options,
                                         WeightStore& store);

/// How long `work` takes.
double milliseconds(const std::function<void()>& work);

}  // namespace quench::cpu
