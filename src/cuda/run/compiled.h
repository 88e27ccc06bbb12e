#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/run/branches.h"
#include "cuda/run/buckets.h"
#include "cuda/run/resources.h"
#include "cuda/run/tactic.h"
#include "runtime/program_info.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

/// How to run one region near one tuning point.
struct Choice {
  std::shared_ptr<const Tactic> best;       ///< At the point's own sizes.
  std::shared_ptr<const Tactic> generated;  ///< The best of those that serve all sizes.
  std::optional<double> microseconds;       ///< Of `best`, if it was timed.
  Digest key;                               ///< Covers all that the choice depends on.
  /// Generated tactics that came close, and need no more workspace. None if the cache chose.
  std::vector<std::shared_ptr<const Tactic>> rivals;
  /// If its tactics do a neighbouring step too: that chain's number.
  std::optional<size_t> chain;

  double expected_microseconds() const { return microseconds.value_or(3); }
};

/// What tells a region from the others that share its kernels. See CanonicalRegion.
struct Bindings {
  std::vector<int> buffers;
  std::vector<size_t> starts;
  std::vector<float> parameters;

  static Bindings of(const CanonicalRegion& canonical) {
    return {canonical.buffers, canonical.starts, canonical.schedule.parameters};
  }
};

/// What a run and a profile need to know of a region. Its code lives on in its tactics.
struct CompiledStep {
  Bindings own;
  std::vector<int> symbols;  ///< As CanonicalRegion::symbols.
  std::vector<int> after;
  std::string kind;
  std::vector<OriginPtr> origins;
  RegionCost cost;
  std::map<size_t, Bindings> chains;  ///< Those that may run in its place, by their numbers.

  const Bindings& bindings_for(const Choice& choice) const {
    return choice.chain ? chains.at(*choice.chain) : own;
  }
  /// Those that the choice's tactics are given.
  std::span<const int> buffers_for(const Choice& choice) const {
    if (choice.best->calls.empty()) return {};
    return bindings_for(choice).buffers;
  }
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
  /// A kernel's parameters may have 32,764 bytes, or 4,096 before CUDA 12.1.
  size_t most_words_per_launch = driver_version() == 12000 ? 496 : 4080;

  /// What one launch of the writer writes. Rounded up, so that few writers are ever compiled.
  size_t words_per_launch() const {
    return std::min(round_up(symbols + inputs + outputs + 1, 16), most_words_per_launch);
  }
  size_t words() const { return round_up(symbols + inputs + outputs + 1, words_per_launch()); }
  size_t launches() const { return words() / words_per_launch(); }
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
  std::vector<CompiledStep> steps;
  std::vector<Tuning> tunings;
  Buckets buckets;
  ArgumentBlock arguments;
  /// By buffer and type: a tactic may want a constant in another type too.
  std::map<std::pair<int, DType>, DeviceMemory> weights;
  std::map<Value, DeviceMemory> derived_weights;  ///< Those of them that have a recipe.
  size_t weight_bytes = 0;

  const Context& context() const { return resources->context; }
  const Tuning& tuning_for(const Bucket& bucket) const {
    return tunings[buckets.nearest_point(bucket)];
  }
  /// The tactic of each step.
  std::vector<const Tactic*> tactics_for(const Bucket& bucket) const;
};

/// The steps dealt out to at most that many branches, by the times of their choices.
Branches branch_out(const std::vector<CompiledStep>& steps, const std::vector<Choice>& choices,
                    int most_branches);

}  // namespace quench::cuda
