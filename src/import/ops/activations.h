#pragma once

#include "import/formulas.h"

/// The activations with parameters that the recurrent operators can name too.
namespace quench::importer {

inline Value leaky_relu(Value x, Operand slope) { return select(less(x, 0), mul(x, slope), x); }
inline Value thresholded_relu(Value x, double alpha) { return select(less(alpha, x), x, 0); }
inline Value elu(Value x, double alpha) { return select(less(x, 0), mul(expm1(x), alpha), x); }
inline Value softsign(Value x) { return div(x, add(abs(x), 1)); }
inline Value hard_sigmoid(Value x, double alpha, double beta) {
  return clamp(add(mul(x, alpha), beta), 0, 1);
}

}  // namespace quench::importer
