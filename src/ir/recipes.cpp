#include "ir/recipes.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "ir/builder.h"
#include "ir/folding.h"

namespace quench::ir {
namespace {

Recipes& book_of(Value recipe) { return static_cast<Recipes&>(*recipe->graph); }

Value own_recipe(Value node) {
  const auto* constant = node->as<op::Constant>();
  return constant != nullptr ? constant->recipe() : nullptr;
}

bool has_equal_elements(const Tensor& tensor) {
  const Bytes& bytes = tensor.bytes;
  const size_t step = byte_size(tensor.dtype);
  return bytes.size() <= step ||
         std::memcmp(bytes.data(), bytes.data() + step, bytes.size() - step) == 0;
}

/// Stops early once the rest cannot change on which side of the range it is.
double greatest_in_group(const Tensor& tensor, const RangeTest& test, int64_t group,
                         int64_t length) {
  double greatest = 0;
  for (int64_t outer = 0; outer < test.outer; ++outer) {
    const int64_t first = (outer * test.groups + group) * length;
    for (int64_t i = first; i < first + length; ++i) {
      const double magnitude = std::abs(to_double(tensor.get(i)));
      if (std::isfinite(magnitude)) {
        greatest = std::max(greatest, magnitude);
      } else if (test.non_finite_is_above) {
        return INFINITY;
      }
      if (greatest > 0 && greatest >= test.low && std::isinf(test.high)) return greatest;
    }
  }
  return greatest;
}

}  // namespace

Recipes::Recipes() {
  static std::atomic<uint64_t> made = 0;
  serial_ = ++made;
}

Value Recipes::weight(int position, DType dtype, const Dims& dims) {
  return intern(op::Input{position}, dtype, to_shape(dims), {});
}

Value Recipes::literal(const Tensor& tensor) {
  const auto [own, is_new] = literals_.try_emplace(digest_of(tensor.bytes.text()));
  if (is_new) own->second = Bytes::copy_of(tensor.bytes.text());
  return constant(*this, {tensor.dtype, tensor.dims, own->second});
}

Digest identity_of(Value recipe) {
  return {book_of(recipe).serial_, static_cast<uint64_t>(recipe->id)};
}

std::vector<int> weights_behind(const std::vector<Value>& recipes) {
  std::vector<int> positions;
  for (const Value node : nodes_behind(recipes)) {
    if (const auto* input = node->as<op::Input>()) positions.push_back(input->position);
  }
  std::ranges::sort(positions);
  return positions;
}

void pin_recipe(Value recipe) {
  for (const int position : weights_behind({recipe})) book_of(recipe).pinned.insert(position);
}

void pin_value(Value fixed) {
  for (const Value node : nodes_behind({fixed})) {
    if (const Value recipe = own_recipe(node)) pin_recipe(recipe);
  }
}

std::vector<Value> recipes_of(const std::vector<Value>& fixed) {
  Recipes* book = nullptr;
  std::unordered_set<Value> dependents;
  const auto depends = [&](Value node) { return dependents.contains(node); };
  for (const Value node : nodes_behind(fixed)) {
    const Value recipe = own_recipe(node);
    if (recipe != nullptr) book = &book_of(recipe);
    if (recipe != nullptr || std::ranges::any_of(node->operands, depends)) dependents.insert(node);
  }
  std::vector<Value> recipes(fixed.size());
  if (book == nullptr) return recipes;

  std::vector<Value> wanted = fixed;
  std::erase_if(wanted, std::not_fn(depends));
  std::unordered_map<Value, Value> copies;
  for (const Value node : nodes_behind(wanted)) {
    std::vector<Value> operands;
    for (const Value operand : node->operands) operands.push_back(copies.at(operand));
    if (const auto* known = node->as<op::Constant>()) {
      copies[node] = known->recipe() != nullptr ? known->recipe() : book->literal(known->peek());
    } else {
      copies[node] = operands.empty() ? book->intern(node->op, node->dtype, node->shape, {})
                                      : rebuild(node, operands);
    }
  }
  for (size_t i = 0; i < fixed.size(); ++i) {
    if (depends(fixed[i]) && copies.at(fixed[i])->reads_inputs) recipes[i] = copies.at(fixed[i]);
  }
  return recipes;
}

Value derived_constant(Graph& graph, Tensor tensor, Value recipe) {
  if (recipe != nullptr && has_equal_elements(tensor)) pin_recipe(std::exchange(recipe, nullptr));
  const DType dtype = tensor.dtype;
  Shape shape = to_shape(tensor.dims);
  return graph.intern(op::Constant(std::move(tensor), recipe), dtype, std::move(shape), {});
}

Value folded(Value fixed) {
  return derived_constant(*fixed->graph, evaluate_fixed(fixed), recipes_of({fixed})[0]);
}

RangeAnswer test_range(const Tensor& tensor, const RangeTest& test) {
  RangeAnswer answer;
  if (test.groups * test.outer == 0) return answer;
  const bool is_whole = test.groups == 1 && !test.non_finite_is_above && std::isfinite(test.high);
  const int64_t length = tensor.size() / (test.groups * test.outer);
  for (int64_t group = 0; group < test.groups; ++group) {
    const double greatest =
        is_whole ? largest_magnitude(tensor) : greatest_in_group(tensor, test, group, length);
    answer.below |= greatest < test.low && (greatest > 0 || test.zero_is_below);
    answer.above |= greatest > test.high;
  }
  return answer;
}

RangeAnswer test_range(Value fixed, const RangeTest& test) {
  const Value recipe = recipes_of({fixed})[0];
  if (recipe == nullptr) return test_range(evaluate_fixed(fixed), test);
  auto& answers = book_of(recipe).answers;
  if (const auto known = answers.find({recipe, test}); known != answers.end()) return known->second;
  const RangeAnswer answer = test_range(evaluate_fixed(fixed), test);
  return answers[{recipe, test}] = answer;
}

Recipes::Question summarised(const Recipes::Question& question) {
  constexpr int64_t few = 1 << 14;
  auto [recipe, test] = question;
  const int64_t size = recipe->size().constant();
  if (size <= few || test.non_finite_is_above) return question;
  if (test.groups == 1) test.outer = 1;
  // One group is reduced by rows, which is work for the whole device.
  const int64_t groups =
      test.groups == 1 && recipe->rank() > 1 ? recipe->shape[0].constant() : test.groups;
  const Value magnitude = apply(
      ScalarOp::abs, reshape(recipe, to_shape({test.outer, groups, size / test.outer / groups})));
  const Value finite = select(less(magnitude, double{INFINITY}), magnitude, 0.0);
  test.outer = 1;
  return {reduce(ReduceOp::max, finite, {0, 2}, false), test};
}

}  // namespace quench::ir
