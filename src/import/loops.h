#pragma once

#include "import/onnx_node.h"

namespace quench::importer {

/// Unrolled trips fuse with each other and need no host, but each has kernels of its own.
constexpr int64_t most_unrolled_trips = 16;

/// ControlFlow::repeat for a body that never ends the loop, but unrolled if it is short.
ControlFlow::Trip iterate(ControlFlow& flow, const Expr& trips, const std::vector<Value>& state,
                          const ControlFlow::Body& body);

/// The same for a body so small that launching it costs more than running it, and that has no
/// actions. Each launch takes several trips.
ControlFlow::Trip iterate_in_bursts(ControlFlow& flow, const Expr& trips,
                                    const std::vector<Value>& state, const ControlFlow::Body& body);

/// ControlFlow::Trip, with sequences and optionals among the state.
struct ItemTrip {
  Items state;
  Items layers;
  Expr goes_on = 1;
};
using ItemBody = std::function<ItemTrip(const Expr& trip, const Items& state)>;

/// Gives the last state, then the stacks. `enters` is as in ControlFlow::repeat.
Items repeat(ControlFlow& flow, const Expr& limit, const Items& state, const ItemBody& body,
             Value enters = nullptr);

}  // namespace quench::importer
