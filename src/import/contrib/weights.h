#pragma once

#include "import/formulas.h"

namespace quench::importer {

/// Each byte of the last axis becomes its codes, the lowest bits first.
Value codes_in(Value bytes, int bits);

}  // namespace quench::importer
