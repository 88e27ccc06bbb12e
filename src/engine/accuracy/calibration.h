#pragma once

#include <quench/quench.h>

#include "engine/plan/plan.h"

namespace quench {

/// For INT8 or FP8: none if the model is quantized already, else those given, else those of the
/// fitted samples. Throws Error if it has none of these, or if those given do not suit the samples.
Scales scales_for(const Model& model, std::span<const Sample> samples, const BuildOptions& options);

/// The plan's model, untuned and not quantized, whose outputs are these tensors in float32.
Engine make_observer(const Plan& plan, std::span<const std::string> tensors,
                     const LoadOptions& options);

}  // namespace quench
