#include "passes/requested_precision.h"

#include <algorithm>
#include <array>

namespace quench {

int fidelity(Precision precision) {
  using enum Precision;
  constexpr std::array ladder = {fp8, int8, bf16, fp16, tf32, fp32};
  return static_cast<int>(std::ranges::find(ladder, precision) - ladder.begin());
}

NodePrecision Precisions::pinned(const OriginPtr& origin) const {
  if (origin && origin->needs_float32) return {Precision::fp32, Precision::fp32};
  const auto found = origin ? nodes.find(origin->tensor) : nodes.end();
  if (found == nodes.end()) return {};
  NodePrecision pin = found->second;
  if (pin.arithmetic && is_quantized(*pin.arithmetic)) pin.arithmetic.reset();
  if (!pin.result || is_quantized(*pin.result)) pin.result = pin.arithmetic;
  return pin;
}

const OriginPtr& Precisions::stricter(const OriginPtr& a, const OriginPtr& b) const {
  const auto demands = [&](const OriginPtr& origin) {
    const NodePrecision pin = pinned(origin);
    return std::tuple(fidelity(pin.arithmetic.value_or(floats)), pin.arithmetic.has_value(),
                      fidelity(pin.result.value_or(floats)));
  };
  return demands(b) > demands(a) ? b : a;
}

bool uses_f16(const Precisions& precisions) {
  return precisions.floats == Precision::fp16 ||
         std::ranges::any_of(precisions.nodes, [](const auto& entry) {
           return entry.second.arithmetic == Precision::fp16 ||
                  entry.second.result == Precision::fp16;
         });
}

}  // namespace quench
