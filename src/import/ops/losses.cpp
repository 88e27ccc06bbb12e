#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

Value negative_log_likelihood(const OnnxNode& node, Value log_probabilities) {
  const Shape& shape = log_probabilities->shape;
  const Value labels =
      with_shape(node.input(1), joined({{shape[0]}, part_of(shape, 2)}), "the targets");
  const Value is_ignored = node.has("ignore_index")
                               ? equal(labels, node.integer("ignore_index"))
                               : scalar(node.graph(), DType::boolean, int64_t{0});
  const auto [targets, is_valid] =
      checked_between(node.flow(), select(is_ignored, 0, labels), 0, shape[1] - 1, "label");
  Value weights = node.has_input(2)
                      ? take(with_shape(node.input(2), {shape[1]}, "the weights"), 0, targets)
                      : full(node.graph(), log_probabilities->dtype, targets->shape, 1.0);
  Value losses =
      mul(neg(pick(take_along(log_probabilities, 1, unsqueeze(targets, 1)), 1, 0)), weights);
  weights = zero_unless(is_valid, select(is_ignored, 0, weights));
  losses = zero_unless(is_valid, select(is_ignored, 0, losses));
  const std::string reduction = node.choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") return losses;
  const std::vector<int> axes = axes_between(0, targets->rank());
  const Value total = sum(losses, axes, false);
  return reduction == "sum" ? total : div(total, sum(weights, axes, false));
}

Value likelihood_loss(const OnnxNode& node) {
  return negative_log_likelihood(node, node.input(0, 2));
}

Outputs cross_entropy_loss(const OnnxNode& node) {
  const Value log_probabilities = log_softmax(node.input(0, 2), 1);
  return {negative_log_likelihood(node, log_probabilities), log_probabilities};
}

}  // namespace

Operators loss_operators() {
  return {
      {"NegativeLogLikelihoodLoss", likelihood_loss, Types::widened},
      {"SoftmaxCrossEntropyLoss", cross_entropy_loss, Types::widened},
  };
}

}  // namespace quench::importer
