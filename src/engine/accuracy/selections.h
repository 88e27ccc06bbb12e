#pragma once

#include <quench/quench.h>

#include <span>
#include <vector>

#include "onnx/model.h"

namespace quench {

/// The nodes of a model's main graph that choose elements by their scores: TopK, ArgMax, ArgMin and
/// NonMaxSuppression. Where scores nearly tie, rounding decides the choice, and whole rows of the
/// outputs then move. So the reference is made to follow the engine's choices, and each choice is
/// judged by the reference's scores.
class Selections {
 public:
  /// `nodes` are the model's working nodes.
  explicit Selections(std::span<const onnx::Node* const> nodes);

  bool empty() const { return nodes_.empty(); }

  /// The model with one more output for each selection: its indices.
  onnx::Model observed(onnx::Model model) const;
  /// The model with one more input for each selection, which takes the place of its indices, and
  /// with what the selections read as more outputs.
  onnx::Model following(onnx::Model model) const;
  /// The feeds of those inputs, given the added outputs of the observed model.
  Feeds feeds_of(std::span<const Array> indices) const;

  /// The relative change to its scores that the worst choice takes to be right. `operands` are the
  /// added outputs of the model that followed these `indices`.
  double error(std::span<const Array> indices, std::span<const Array> operands) const;

 private:
  std::vector<onnx::Node> nodes_;
};

}  // namespace quench
