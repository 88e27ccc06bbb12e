#pragma once

#include "import/formulas.h"

namespace quench::importer {

/// [batch, time, heads * depth] as [batch, heads, time, depth]. Four axes are left as they are.
Value split_heads(Value x, int64_t heads);
Value merge_heads(Value x);

}  // namespace quench::importer
