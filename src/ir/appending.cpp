#include "ir/appending.h"

#include <algorithm>

#include "ir/builder.h"

namespace quench::ir {

std::vector<Value> fronts_of(Value whole) {
  std::vector<Value> fronts = {whole};
  while (fronts.back()->is<op::Concat>() && fronts.back()->as<op::Concat>()->axis == 0) {
    fronts.push_back(fronts.back()->operands[0]);
  }
  return fronts;
}

bool starts_with_placeholder(Value whole) {
  const auto* input = fronts_of(whole).back()->as<op::Input>();
  return input != nullptr && input->position >= std::ssize(whole->graph->inputs);
}

Value rest_after(Value front, Value whole) {
  if (whole == front) {
    Shape none = front->shape;
    none[0] = 0;
    return full(*front->graph, front->dtype, none, 0.0);
  }
  if (std::ranges::count(fronts_of(whole), front) == 0) {
    return slice(whole, 0, front->shape[0], whole->shape[0] - front->shape[0]);
  }
  std::vector<Value> parts;
  for (Value x = whole; x != front; x = x->operands[0]) {
    parts.insert(parts.begin(), x->operands.begin() + 1, x->operands.end());
  }
  return concat(parts, 0);
}

std::vector<Value> with_fronts(const std::vector<Value>& fronts, std::vector<Value> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (fronts[i] != nullptr) values[i] = concat({fronts[i], values[i]}, 0);
  }
  return values;
}

}  // namespace quench::ir
