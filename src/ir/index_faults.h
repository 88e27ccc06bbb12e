#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

/// How a run tells the host of an index that is out of range, without the host waiting for it.
///
/// Each check gives a code for each index. A segment reduces its codes to the least, which names
/// the earliest check that failed, and leaves that in a record that both host and device can reach.
namespace quench {

/// What an error says of a check.
struct IndexCheck {
  OriginPtr origin;
  std::string noun;              ///< "index", "label", ...
  std::optional<Range> allowed;  ///< If it is the same for all shapes.
};

/// The codes of the check with that number. `is_valid` has the shape of `indices`.
Value fault_codes(size_t check, Value indices, Value is_valid);
/// The same codes, but no fault unless the condition holds.
Value faults_if(Value condition, Value codes);
/// Appends an input and an output, both of which must be given the address of one FaultRecord.
void record_faults(Graph& graph, const std::vector<Value>& codes);

/// Each word has one writer, so runs may be in flight while the host reads. A fault waits while the
/// words differ, and runs then leave it as it is.
struct FaultRecord {
  uint64_t written = 0;   ///< By the device.
  uint64_t reported = 0;  ///< By the host.

  /// The message for the fault that waits, if any. It is given once.
  std::optional<std::string> take(std::span<const IndexCheck> checks);
};

}  // namespace quench
