#pragma once

#include <optional>
#include <string>
#include <vector>

#include "schedule/schedule.h"

namespace quench::cuda {

/// An activation as one call, which takes fewer instructions than its spelling.
struct Activation {
  int operand = 0;
  std::string pattern;  ///< The call, with $ for the operand.
};

/// The activation that instruction `last` completes, if any:
/// - The tanh of a softplus, as in Mish.
/// - If the result may be `coarse`, a GELU: x * (1 + f) / 2 with its factors in any order, where f
///   is erf(x / sqrt(2)), or the tanh of an odd cubic of x.
std::optional<Activation> activation_at(const std::vector<Instruction>& code, int last,
                                        bool coarse);

}  // namespace quench::cuda
