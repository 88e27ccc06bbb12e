#pragma once

#include <span>
#include <string_view>

#include "ir/graph.h"

namespace quench {

/// A range in Nsight's timeline, in the domain "Quench". Without such a tool it costs next to
/// nothing.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  /// For a step, as `conv: /layer1/Conv, /layer1/Relu`.
  NvtxRange(std::string_view kind, std::span<const OriginPtr> origins);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace quench
