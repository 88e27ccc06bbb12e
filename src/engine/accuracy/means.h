#pragma once

#include "engine/plan/plan.h"

namespace quench {

/// For the products whose inputs have a scale in the plan. Empty without samples.
InputMeans measure_input_means(const Plan& plan, std::span<const Sample> samples,
                               const LoadOptions& options);

}  // namespace quench
