#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorrt/engine.h"

namespace quench::tensorrt {

enum class InformationFormat : std::uint8_t { one_line, json };

/// An engine's layers, which are the fused steps of each profile in turn.
class Inspector {
 public:
  /// Gives only names, unless the verbosity is `detailed`.
  Inspector(const CudaEngine& engine, ProfilingVerbosity verbosity);

  int64_t layer_count() const;
  std::string layer_information(int64_t layer, InformationFormat format) const;
  std::string engine_information(InformationFormat format) const;

 private:
  struct Content;
  std::shared_ptr<const Content> content_;
};

/// For each step, a name made of its nodes' that no other step has.
std::vector<std::string> layer_names(const std::vector<Step>& steps);

}  // namespace quench::tensorrt
