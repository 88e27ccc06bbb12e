#pragma once

#include <vector>

#include "ir/graph.h"

/// Tensors that grow along their first axis. A loop appends to one in place, where a Concat would
/// copy all of it on every trip.
namespace quench::ir {

/// The value, then each that it starts with, down to the shortest.
std::vector<Value> fronts_of(Value whole);
/// Whether its shortest front is one that an action fills, such as the state of a loop.
bool starts_with_placeholder(Value whole);
/// What follows `front` in `whole`, which starts with the same elements.
Value rest_after(Value front, Value whole);
/// Puts each front that is not null before its value.
std::vector<Value> with_fronts(const std::vector<Value>& fronts, std::vector<Value> values);

}  // namespace quench::ir
