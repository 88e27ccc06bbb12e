#pragma once

#include "ir/control_flow.h"

namespace quench::importer {

/// The first `frequencies` terms of the transform of x[.., times, 1 or 2], which is cut or filled
/// with zeros to `length`. The inverse is not divided by the length.
Value fourier(ControlFlow& flow, Value x, const Expr& frequencies, const Expr& length,
              bool inverse);

}  // namespace quench::importer
