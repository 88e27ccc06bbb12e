#pragma once

#include "passes/pipeline.h"

namespace quench::passes {

/// The elements of fixed values. Each has the same bits whatever the others are, since a load that
/// skips the passes computes them in other groups than the build did.
std::vector<Tensor> compute_constants(const std::vector<Value>& values, const Evaluator& evaluate);

}  // namespace quench::passes
