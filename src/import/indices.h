#pragma once

#include <string_view>

#include "ir/control_flow.h"

/// Indices that the model supplies. One that is out of range is an error that names the node. Where
/// only a run can tell, the run goes on: it reads zero there, or drops the update.
namespace quench::importer {

struct Positions {
  Value value = nullptr;
  /// Of the same shape. Null if they are all known to be in range, and then nothing is checked.
  Value is_valid = nullptr;
};

/// Checks that the integers are from `least` to `most`. `noun` is for the message.
Positions checked_between(ControlFlow& flow, Value integers, const Expr& least, const Expr& most,
                          std::string_view noun);
/// Places on an axis of that size, of which the negative ones count from its end.
Positions checked_positions(ControlFlow& flow, Value indices, const Expr& size);

/// `x`, with zeros where `is_valid` is given and false. The axes of that are the first of those of
/// `x` that start at `axis`.
Value zero_unless(Value is_valid, Value x, int axis = 0);

}  // namespace quench::importer
