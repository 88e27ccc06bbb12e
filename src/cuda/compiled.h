#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cuda/branches.h"
#include "cuda/buckets.h"
#include "cuda/resources.h"
#include "cuda/tuner.h"
#include "runtime/anatomy.h"

namespace quench::cuda {

/// What is left of a region once it has its tactics.
struct Step {
  std::vector<int> buffers;  ///< As LoneRegion::buffers.
  std::vector<int> symbols;  ///< As LoneRegion::symbols.
  std::vector<int> after;
  std::string kind;
  std::vector<OriginPtr> origins;
  Demand demand;
};

/// How the steps run near one tuning point.
struct Tuning {
  Point point;
  std::vector<Choice> choices;  ///< For each step.
  Branches branches;
  bool prefetches = false;  ///< Whether steps fetch the weights of later ones.
};

/// The block at the start of each arena, from which kernels read what changes with each call.
/// Its 64-bit words are the symbols, then the inputs' pointers, then the outputs'.
struct ArgumentBlock {
  size_t symbols = 0;
  size_t inputs = 0;
  size_t outputs = 0;
  LoadedKernel writer;

  /// Rounded up, so that few writers are ever compiled.
  size_t words() const { return round_up(symbols + inputs + outputs + 1, 16); }
  size_t offset_of(const Buffer& buffer) const {
    const size_t first = symbols + (buffer.kind == Buffer::Kind::output ? inputs : 0);
    return (first + buffer.position) * sizeof(int64_t);
  }
  std::string writer_source() const;
  static void fill(std::span<int64_t> words, const Call& call);
};

/// A schedule that is ready to run. Its executors only read it.
struct Compiled {
  std::shared_ptr<Resources> resources;
  std::vector<Buffer> buffers;  ///< Without the constants' contents.
  std::vector<Step> steps;
  std::vector<Tuning> tunings;
  Buckets buckets;
  ArgumentBlock arguments;
  /// By buffer and type: a tactic may want a constant in another type too.
  std::map<std::pair<int, DType>, DeviceMemory> weights;
  size_t weight_bytes = 0;

  const Context& context() const { return resources->context; }
  const Tuning& tuning_for(const Bucket& bucket) const {
    return tunings[buckets.nearest_point(bucket)];
  }
  /// The tactic of each step.
  std::vector<const Tactic*> tactics_for(const Bucket& bucket) const;
};

/// The steps dealt out to at most that many lanes, by the times of their choices.
Branches branch_out(const std::vector<Step>& steps, const std::vector<Choice>& choices, int lanes);

}  // namespace quench::cuda
