#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/settings/settings.h"
#include "ir/recipes.h"

namespace quench {

/// Which float32 weights a compact engine rounds to half, so that its plan can store them so. The
/// importer and the plan apply the same rule, and a loaded plan computes as the engine did.
struct Compaction {
  DType half = DType::f16;
  /// The weights that only products and embeddings read. Each is rounded if it passes its tests.
  std::map<std::string, std::vector<ir::RangeTest>> candidates;

  /// Has no candidates unless the settings ask for it.
  Compaction(const onnx::Model& model, const Settings& settings);

  /// `Elements` is a Tensor or a constant.
  template <typename Elements>
  bool rounds(const std::string& name, const Elements& weight) const {
    const auto found = candidates.find(name);
    if (found == candidates.end()) return false;
    for (const ir::RangeTest& test : found->second) {
      if (!ir::test_range(weight, test).is_within()) return false;
    }
    return true;
  }
};

}  // namespace quench
