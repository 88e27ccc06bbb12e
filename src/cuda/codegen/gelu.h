#pragma once

#include <optional>
#include <string>
#include <vector>

#include "schedule/schedule.h"

namespace quench::cuda {

/// A GELU as one call of the namespace `coarse`, which takes fewer instructions than its spelling.
struct Gelu {
  int operand = 0;
  std::string pattern;  ///< The call, with $ for the operand.
};

/// If instruction `last` is x * (1 + f) / 2 with its factors in any order, where f is
/// erf(x / sqrt(2)), or the tanh of an odd cubic of x.
std::optional<Gelu> gelu_at(const std::vector<Instruction>& code, int last);

}  // namespace quench::cuda
