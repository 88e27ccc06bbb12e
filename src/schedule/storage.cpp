#include "schedule/storage.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"

namespace quench {
namespace {

// Costs are in additions, as op_cost gives them.
/// What is worth recomputing rather than storing, with one full-sized read and with none.
constexpr int cheap_with_stream = 8;
constexpr int cheap_without_stream = 24;
/// A gather computes its index once for all the lanes that share it.
constexpr int cheap_index = 64;
/// Bounds the size of a kernel, and the depth of recursion, on very long chains.
constexpr int dearest_inline = 400;
/// A single use through a view that pads seems to evaluate each element a little more than once.
constexpr double padded_once = 1.9;
/// Up to here attention is bound by reading the keys, so they are read where they lie.
constexpr int64_t few_queries = 8;

/// Views and concats only move elements: their users are really their operands' users.
bool is_transparent(Value node) { return node->is<op::Reindex>() || node->is<op::Concat>(); }

/// Whether the node is a view that repeats a vector by moving through it with two axes at once.
bool reads_diagonals(Value node) {
  const auto* view = node->as<op::Reindex>();
  if (view == nullptr || view->index.size() != 1 || !ir::repeats(node)) return false;
  const auto steps_by = [&](int64_t step) {
    for (int axis = 0; axis < node->rank(); ++axis) {
      if (stride_of(view->index[0], axis) == Expr(step)) return true;
    }
    return false;
  };
  return steps_by(1) && steps_by(-1);
}

std::optional<Strided> strided_layout(Value value, const Expr& address) {
  Strided layout{0, address, value->shape, {}};
  for (int axis = 0; axis < value->rank(); ++axis) {
    const auto stride = stride_of(address, axis);
    if (!stride || stride->has_variables() || !provably_nonnegative(*stride)) return std::nullopt;
    layout.strides.push_back(*stride);
    layout.offset = substitute(layout.offset, axis, 0);
  }
  return layout;
}

Strided dense_layout(const Shape& shape) {
  Strided layout{0, 0, shape, {}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    layout.strides.push_back(shape[axis] == 1 ? 0 : product(std::span(shape).subspan(axis + 1)));
  }
  return layout;
}

/// The operand's layout within its source, if the product's kernels can read it there.
std::optional<Strided> layout_in_source(Value product, int position) {
  const Value operand = product->operands[position];
  const Value source = ir::source_of(operand);
  if (ir::is_guarded(operand)) return std::nullopt;
  const bool must_be_dense =
      position == 1 && (product->is<op::Conv>() || source->is<op::Constant>());
  if (must_be_dense && !ir::keeps_order(operand)) return std::nullopt;
  auto layout = strided_layout(operand, ir::address_of(operand));
  if (!layout || operand->shape.back() == 1 || layout->strides.back() == 1) return layout;
  // A transposed matrix will do, unless it is yet to be computed and so can be had either way.
  const bool transposed = product->is<op::MatMul>() && layout->strides.rbegin()[1] == 1;
  return transposed && !source->is<op::Concat>() ? layout : std::nullopt;
}

}  // namespace

std::optional<Guard> first_showing(Value view) {
  if (ir::is_guarded(view)) return std::nullopt;
  const Expr address = ir::address_of(view);
  const Index at = variables_over(view->shape);
  Guard guard;
  Shape distinct = view->shape;
  Dims repeats(view->rank(), 1);
  for (int axis = 0; axis < view->rank() - 2; ++axis) {
    const Expr& extent = view->shape[axis];
    for (int64_t count = extent.is_constant() ? extent.constant() : 1; count > 1; --count) {
      if (extent.constant() % count != 0) continue;
      const Expr within = Expr::variable(view->rank(), count);
      const Expr group = Expr::variable(axis, extent.constant() / count);
      if (substitute(address, axis, group * count + within).uses(view->rank())) continue;
      add_condition(guard, -mod(at[axis], count));
      distinct[axis] = extent.constant() / count;
      repeats[axis] = count;
      break;
    }
  }
  Index firsts = variables_over(distinct);
  for (int axis = 0; axis < view->rank(); ++axis) firsts[axis] = firsts[axis] * repeats[axis];
  const Expr once = substitute(address, firsts);
  const Traversal order = memory_order(distinct, once);
  const bool is_permutation = product(distinct) == ir::source_of(view)->size() &&
                              join_digits(substitute(once, order.index)) ==
                                  flatten(variables_over(order.sizes), order.sizes);
  return is_permutation ? std::optional(guard) : std::nullopt;
}

Storage::Storage(const Graph& graph, const std::vector<Value>& nodes,
                 const PrecisionPolicy& precision, const Target& target)
    : precision_(precision), facts_(graph) {
  for (size_t position = 0; position < graph.outputs.size(); ++position) {
    const Value value = graph.outputs[position].value;
    facts_[value].users += 1;
    facts_[value].evaluations += 1;
    facts_[value].escapes = true;
    // These are assembled in place, by several regions.
    if (value->is<op::Concat>() || value->is<op::Scatter>()) {
      facts_[value].demanded = true;
      facts_[value].output = static_cast<int>(position);
    }
    if (const auto* scatter = value->as<op::Scatter>(); scatter != nullptr && scatter->in_place) {
      facts_[value].output = *scatter->in_place;
    }
  }
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) { count_uses(node); });
  for (const Value node : nodes) {
    if (target.attention_copies_cache && node->is<op::Attention>()) let_attention_copy(node);
  }
  for (const Value node : nodes) {
    estimate(node);
    facts_[node].stored = should_store(node);
  }
}

void Storage::note_sink(Value operand, Value user) {
  Facts& own = facts_[operand];
  const Value sink = facts_[user].escapes || facts_[user].demanded ? user : facts_[user].sink;
  own.escapes |= !user->is<op::Pointwise>() || (own.sink != nullptr && own.sink != sink);
  own.sink = sink;
  if (own.first_user == nullptr) own.first_user = user;
  own.forks |= own.first_user != user;
}

void Storage::count_uses(Value node) {
  // Uses that meet again, as in x * sigmoid(x), share one evaluation.
  if (!facts_[node].escapes) {
    facts_[node].users = 1;
    facts_[node].evaluations = 1;
  }
  if (node->is<op::Attention>()) {
    const Value scores = node->operands[3];
    const bool few = scores->shape.rbegin()[1].range().max <= few_queries;
    for (int i = 0; i < 3; ++i) demand_attention_operand(node->operands[i], few);
    const auto area = static_cast<double>(product(std::span(scores->shape).last(2)).hint());
    for (int i = 3; i < 5 && !few; ++i) forbid_scores(node->operands[i], area);
  } else if (ir::is_product(node)) {
    for (int i = 0; i < 2; ++i) {
      if (layout_in_source(node, i)) facts_[ir::source_of(node->operands[i])].demanded = true;
    }
  }

  if (reads_diagonals(node)) facts_[node->operands[0]].slides = true;

  const Facts& own = facts_[node];
  const bool passes_on = is_transparent(node) && !own.demanded;
  for (size_t i = 0; i < node->operands.size(); ++i) {
    const Value operand = node->operands[i];
    note_sink(operand, node);
    if (node->is<op::Pointwise>() && i > 0 && operand == node->operands[i - 1]) continue;
    double evaluations = passes_on ? own.evaluations : 1;
    if (i == 0 && (node->is<op::Reindex>() || node->is<op::Gather>())) {
      evaluations *= ir::typical_size(node) / std::max(ir::typical_size(operand), 1.0);
    }
    facts_[operand].users += passes_on ? own.users : 1;
    facts_[operand].evaluations += evaluations;
  }
}

void Storage::demand_attention_operand(Value value, bool few_queries) {
  const Value source = ir::source_of(value);
  if (source->is<op::Concat>() && few_queries) {
    for (const Value part : source->operands) demand_attention_operand(part, few_queries);
  } else if (ir::is_op(source, ScalarOp::cast) && source->dtype == DType::f32 &&
             is_half(source->operands[0]->dtype)) {
    demand_attention_operand(source->operands[0], few_queries);
  } else if (ir::is_op(source, ScalarOp::select) && ir::known_uniform(source->operands[2]) &&
             few_queries) {
    facts_[source].forbidden =
        true;  // It hides a cache's padding. Storing it would copy the cache.
    demand_attention_operand(source->operands[1], few_queries);
  } else {
    facts_[source].demanded = true;
  }
}

/// A decoder's step appends to its KV cache and returns it. The attention that reads all of the
/// cache can write it too, which saves reading it twice.
void Storage::let_attention_copy(Value attention) {
  const Range queries = attention->shape.rbegin()[1].range();
  if (queries.min < 1 || queries.max > few_queries) return;
  for (const Value operand : {attention->operands[1], attention->operands[2]}) {
    const Value cache = ir::source_of(operand);
    Facts& own = facts_[cache];
    if (cache->is<op::Concat>() && own.output >= 0 && own.users == 2 && first_showing(operand)) {
      own.copied_by_reader = true;
      own.demanded = false;
    }
  }
}

void Storage::forbid_scores(Value value, double scores) {
  const bool can_inline =
      is_transparent(value) || value->is<op::Pointwise>() || value->is<op::Gather>();
  if (!can_inline || facts_[value].forbidden || ir::typical_size(value) < scores) return;
  facts_[value].forbidden = true;
  for (const Value operand : value->operands) forbid_scores(operand, scores);
}

void Storage::estimate(Value node) {
  Facts& own = facts_[node];
  own.continues |= has_task(node) || node->is<op::Reduce>();
  if (const auto* pointwise = node->as<op::Pointwise>()) own.cost = op_cost(pointwise->scalar);
  if (node->is<op::Gather>() || node->is<op::Concat>()) own.cost = cheap_with_stream;
  for (size_t i = 0; i < node->operands.size(); ++i) {
    const Value operand = node->operands[i];
    if (ir::known_uniform(operand) || (i > 0 && operand == node->operands[i - 1])) continue;
    const Facts& other = facts_[operand];
    own.cost += cost(operand);
    const Value stream = other.stored ? operand : other.stream;
    if (stream != nullptr && !ir::repeats(node)) {
      own.more_streams |=
          (own.stream != nullptr && own.stream != stream) || (!other.stored && other.more_streams);
      own.stream = stream;
    }
    const bool in_step =
        node->is<op::Pointwise>() || (node->is<op::Reindex>() && ir::keeps_order(node));
    own.continues |= in_step && other.continues && other.users == 1 && !other.forks;
  }
  // Between a fork and its sink nothing is stored, lest the sink be in another region.
  if (own.continues && own.forks && !own.escapes) facts_[own.sink].continues = true;
}

bool Storage::should_store(Value node) const {
  const Facts& own = facts_[node];
  if (own.copied_by_reader) return false;
  if (own.demanded || node->is<op::Input>() || node->is<op::Constant>()) return true;
  if (has_task(node) || node->is<op::Reduce>() || node->is<op::Scatter>()) return true;
  if (own.cost > dearest_inline && !node->is<op::Reindex>()) return true;
  if (own.forbidden || is_transparent(node) || node->operands.empty()) return false;
  if (own.continues) return true;
  // Slices that share out a value evaluate each element once, but in separate regions.
  if (own.evaluations < padded_once && own.users == 1) return false;
  if (own.slides && own.cost > cheap_with_stream) return true;
  if (is_integer(node->dtype)) return own.cost > cheap_index;
  if (own.stream == nullptr) return own.cost > cheap_without_stream;
  // If what it reads is stored for its sake alone, it may as well be stored in that one's place.
  const bool owns_stream = facts_[own.stream].users == 1 && !own.stream->operands.empty();
  return own.more_streams || owns_stream || own.cost > cheap_with_stream;
}

Place Storage::home(Value value) const {
  const int output = facts_[value].output;
  if (output >= 0) return {value, value->dtype, output};
  const DType dtype = precision_.storage_type(value);
  if (!is_half(dtype) || !is_extremum(value)) return {value, dtype};
  // A minimum or maximum is one of its operands, and keeps all the digits that they have.
  const Value source = ir::source_of(value->operands[0]);
  const DType given = is_stored(source) ? home(source).dtype : DType::f32;
  return {value, is_float(given) && given != dtype ? DType::f32 : dtype};
}

OperandPlace Storage::operand(Value product, int position) const {
  Value value = product->operands[position];
  if (const auto* packed = product->as<op::PackedMatMul>(); packed != nullptr && position > 0) {
    const Value source = ir::source_of(value);
    ensure(source->is<op::Constant>() && ir::is_reshape(value), "packed weights are folded");
    const bool is_gains = packed->format.has_gains && position + 1 == std::ssize(product->operands);
    const bool multiplies = position == op::PackedMatMul::scales || is_gains;
    return {{source, multiplies ? operand_type(precision_.math(product), 0) : source->dtype},
            dense_layout(value->shape)};
  }
  auto layout = layout_in_source(product, position);
  if (layout) {
    value = ir::source_of(value);
  } else {
    layout = dense_layout(value->shape);
  }
  const DType dtype = operand_type(precision_.math(product), position);
  const bool at_home = is_stored(value) && home(value).dtype == dtype;
  return {at_home ? home(value) : Place{value, dtype}, layout.value()};
}

}  // namespace quench
