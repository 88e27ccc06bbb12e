#pragma once

#include "ir/flow.h"

namespace quench::importer {

/// The row-major positions of the elements that are not zero.
Value true_positions(Flow& flow, Value x);

}  // namespace quench::importer
