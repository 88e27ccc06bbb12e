#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/host_program.h"

/// Caches: outputs that are an input with a little written into it, or appended to it.
///
/// Such an output becomes a Scatter whose memory holds the input when the run starts, so kernels
/// write only what is new. One that grows lies in a buffer of some *capacity*, a symbol of its own,
/// and its readers see it through a view. No value changes, so every numerical rule holds.
namespace quench {

struct CacheUpdate {
  std::optional<int> axis;  ///< Along which the output is longer than the input, if it is.
  Expr tokens;              ///< How many places are written, on that axis or another.
};

/// How the output updates the input, if it does.
std::optional<CacheUpdate> find_cache_update(Value input, Value output);

/// The program takes one address for both ports, where the input must lie as the run starts.
struct InPlaceOutput {
  size_t input = 0;
  size_t output = 0;
  /// If it grows. The memory is row-major, with the symbol `capacity` as the size of this axis.
  std::optional<int> axis;
  int capacity = 0;
  Expr length;               ///< The output's own size there.
  bool needs_zeros = false;  ///< After the input, on that axis.
};

/// Rewrites the last segment, whose first `outputs` are the model's. `state` has inputs by their
/// outputs, as positions: only those may grow, since any other caller's output has no room to
/// spare.
std::vector<InPlaceOutput> update_in_place(host::Pieces& pieces, size_t outputs,
                                           const std::map<size_t, size_t>& state);

}  // namespace quench
