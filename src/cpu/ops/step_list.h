#pragma once

#include <map>
#include <vector>

#include "cpu/step/step.h"
#include "cpu/step/weights.h"
#include "schedule/schedule.h"

namespace quench::cpu {

/// How a weight that steps read is made from a constant of the schedule.
struct Packing {
  Access source;
  std::optional<Shape> shape;  ///< Without one, the weight is the constant as it is.
  std::string name;            ///< See StepList::derive.
  std::function<Bytes(const float* gathered)> make;

  /// `digest` is that of the constant's bytes.
  Weight pack(const Tensor& constant, const Digest& digest, WeightStore& store) const;
};

/// What a step needs of a constant's elements.
struct Condition {
  int buffer = 0;
  bool (*holds)(const Tensor&) = nullptr;
};

/// A program under construction: its steps, and its buffers with those that steps add.
class StepList {
 public:
  StepList(std::vector<Buffer> buffers, WeightStore& store);

  std::span<const Buffer> buffers() const { return buffers_; }
  size_t size() const { return steps_.size(); }
  void add(StepPtr step) { steps_.push_back(std::move(step)); }

  /// Of f32. It gets the next number.
  void add_temporary(const Expr& size) { buffers_.push_back({.size = size}); }
  /// A new f32 buffer that holds the element `source` for each index of `shape`. It is filled now
  /// if that depends on constants alone, and else by a new step.
  int gather(const Shape& shape, const Access& source);
  /// A new f32 constant that `make` gives from what `gather` would hold, which must be a constant.
  /// The name stands for what `make` does. A refit calls it again, while the steps live.
  int derive(const Shape& shape, const Access& source, std::string_view name,
             const std::function<Bytes(const float* gathered)>& make);

  /// Whether the condition holds. If so, a refit checks it again.
  bool relies_on(const Condition& condition);

  struct Result {
    std::vector<StepPtr> steps;
    std::vector<Buffer> buffers;  ///< Without their constants.
    std::vector<Weight> weights;  ///< For each buffer: set if it is a constant that a step reads.
    std::map<int, Packing> packings;  ///< Of each of those.
    std::vector<Condition> conditions;
  };
  Result finish() &&;

 private:
  const Digest& digest_of_constant(int buffer);
  void pack(int target, Packing packing);

  std::vector<StepPtr> steps_;
  std::vector<Buffer> buffers_;
  std::map<int, Weight> weights_;
  std::map<int, Packing> packings_;
  std::vector<Condition> conditions_;
  std::map<int, Digest> digests_;
  WeightStore& store_;
};

}  // namespace quench::cpu
