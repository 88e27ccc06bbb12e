#include <algorithm>
#include <bit>
#include <numeric>

#include "passes/layout.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// What one block of a GPU reduces in about the time that another kernel would cost.
constexpr int64_t block_share = 1 << 14;
constexpr int64_t threads_per_block = 512;
/// How many neighbouring results a block takes when it reduces across memory.
constexpr int64_t results_per_block = 16;
constexpr int64_t most_chunks = 512;

/// An operand [rows.., long.., inner..] is seen as [rows.., chunk, inner.., place in the chunk].
/// The inner axes are reduced too, but only in the second stage: they are the ones that lie next
/// to each other in memory, as the channels of a group do.
struct Split {
  int rows = 0;
  int inner = 0;
  Expr length;
  int64_t chunk = 1;
};

std::optional<Split> plan_split(Value node, const Target& target) {
  const Value operand = node->operands[0];
  const Expr address = ir::address_of(operand);
  const auto stride = [&](int axis) {
    Dims point(operand->rank());
    point[axis] = 1;
    return std::abs(address.hint(point) - address.hint());
  };
  int64_t row_stride = std::numeric_limits<int64_t>::max();
  for (int axis = 0; axis < node->rank(); ++axis) {
    if (stride(axis) > 0) row_stride = std::min(row_stride, stride(axis));
  }
  Split split{node->rank()};
  while (split.rows + split.inner < operand->rank() &&
         stride(operand->rank() - 1 - split.inner) < row_stride) {
    ++split.inner;
  }
  const auto reduced = std::span(operand->shape).subspan(split.rows);
  const bool across_memory = split.inner < std::ssize(reduced);
  if (!across_memory) split.inner = 0;
  split.length = product(reduced.first(reduced.size() - split.inner));

  const int64_t results = std::max<int64_t>(node->size().hint(), 1);
  const int64_t per_block =
      across_memory && split.inner == 0 ? std::min(results, results_per_block) : 1;
  if (product(reduced).hint() * per_block <= block_share ||
      results / per_block * threads_per_block >= target.parallelism) {
    return std::nullopt;
  }
  const auto even_share = static_cast<uint64_t>(split.length.hint() / most_chunks);
  split.chunk =
      std::max<int64_t>(static_cast<int64_t>(std::bit_ceil(even_share)), across_memory ? 64 : 4096);
  if (split.length.hint() < 2 * split.chunk) return std::nullopt;
  // Whole chunks need no guards, and a product's epilogue can take their place.
  for (int64_t chunk = split.chunk; across_memory && 2 * chunk > split.chunk; chunk -= 8) {
    if (!exact_div(split.length, chunk)) continue;
    split.chunk = chunk;
    break;
  }
  return split;
}

Value in_chunks(Value x, const Split& split, Scalar fill) {
  Shape flat(x->shape.begin(), x->shape.begin() + split.rows);
  flat.push_back(split.length);
  flat.insert(flat.end(), x->shape.end() - split.inner, x->shape.end());
  Shape shape = flat;
  shape[split.rows] = ceil_div(split.length, split.chunk);
  shape.emplace_back(split.chunk);
  Index index = variables_over(shape);
  index[split.rows] = index[split.rows] * split.chunk + index.back();
  index.pop_back();
  const Guard guard = {split.length - index[split.rows] - 1};
  return ir::reindex(ir::reshape(x, flat), shape, index, guard, fill);
}

Value partials(ReduceOp combine, Value x, const Split& split) {
  return reduce_in_memory_order(combine, in_chunks(x, split, identity_of(combine, x->dtype)), 1);
}

/// The partial sums of (x - mean)^2, without waiting for the mean: so a norm reads x once.
/// Each chunk is measured from its own mean, as in Chan's parallel variance, so nothing cancels.
Value partial_squares(Value x, Value mean, const Split& split) {
  const Value sums = partials(ReduceOp::sum, x, split);
  const Expr chunk = variables_over(sums->shape)[split.rows];
  const Value count = ir::cast(
      ir::iota(*x->graph, sums->shape, min(split.length - chunk * split.chunk, split.chunk)),
      x->dtype);

  // The squares are built in the order of memory, so that they share a kernel with the sums.
  const Value chunks = in_chunks(x, split, 0.0);
  const Traversal order = memory_order(chunks->shape, ir::address_of(chunks));
  const auto ordered = [&](Value value) { return ir::reindex(value, order.sizes, order.index); };
  const auto spread = [&](Value value) {
    return ordered(ir::broadcast_to(ir::unsqueeze(value, value->rank()), chunks->shape));
  };
  const Value offset = ir::sub(ordered(chunks), ir::div(spread(sums), spread(count)));
  const Guard exists = {split.length - 1 - chunk * split.chunk -
                        variables_over(chunks->shape).back()};
  const Value squares = reduce_in_memory_order(
      ReduceOp::sum, ir::reindex(ir::mul(offset, offset), chunks->shape, order.inverse, exists), 1);

  const Value means = in_chunks(mean, split, 0.0);
  const Value shift =
      ir::sub(ir::div(sums, count), ir::reshape(ir::slice(means, sums->rank(), 0, 1), sums->shape));
  return ir::add(squares, ir::mul(count, ir::mul(shift, shift)));
}

/// x and m, if the reduction sums (x - m)^2 for an m that is constant along each row.
std::optional<std::pair<Value, Value>> squared_deviations(Value node) {
  const Value operand = node->operands[0];
  const Value square = ir::source_of(operand);
  if (node->as<op::Reduce>()->combine != ReduceOp::sum || node->dtype != DType::f32 ||
      ir::is_guarded(operand) || !ir::is_op(square, ScalarOp::mul) ||
      square->operands[0] != square->operands[1] ||
      !ir::is_op(square->operands[0], ScalarOp::sub)) {
    return std::nullopt;
  }
  const auto side = [&](size_t i) {
    return ir::reindex(square->operands[0]->operands[i], operand->shape,
                       ir::view_of(operand).index);
  };
  const std::vector<bool> varies = ir::varying_axes(side(1));
  if (std::find(varies.begin() + node->rank(), varies.end(), true) != varies.end()) return {};
  return std::pair(side(0), side(1));
}

/// A few long rows are scanned in chunks, and each chunk is joined with the total of those before.
Value split_scan(Value node, const Target& target) {
  constexpr int64_t chunk = 2048;
  const Expr& length = node->shape.back();
  if (length.hint() <= block_share ||
      node->size().hint() / length.hint() * threads_per_block * 2 >= target.parallelism) {
    return nullptr;
  }
  const ReduceOp combine = node->as<op::Scan>()->combine;
  const Scalar identity = identity_of(combine, node->dtype);
  const int axis = node->rank() - 1;
  const Value chunks = in_chunks(node->operands[0], {axis, 0, length, chunk}, identity);
  const Value within = ir::scan(combine, chunks, axis + 1);
  const Value totals = ir::scan(combine, ir::slice(within, axis + 1, chunk - 1, 1), axis);

  Index at = variables_over(node->shape);
  at.push_back(mod(at[axis], chunk));
  at[axis] = floor_div(at[axis], chunk);
  const Value own = ir::reindex(within, node->shape, at);
  at[axis] = at[axis] - 1;
  const Value before = ir::reindex(totals, node->shape, at, {at[axis]}, identity);
  return ir::apply(combiner(combine), {before, own});
}

}  // namespace

void split_reductions(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) -> Value {
    const Value node = site.node;
    if (!node->reads_inputs || is_half(node->dtype)) return nullptr;
    if (node->is<op::Scan>()) return split_scan(node, options.target);
    const auto* reduce = node->as<op::Reduce>();
    if (reduce == nullptr) return nullptr;
    const auto split = plan_split(node, options.target);
    if (!split) return nullptr;
    const auto deviations = squared_deviations(node);
    const Value parts = deviations ? partial_squares(deviations->first, deviations->second, *split)
                                   : partials(reduce->combine, node->operands[0], *split);
    std::vector<int> axes(parts->rank() - node->rank());
    std::iota(axes.begin(), axes.end(), node->rank());
    return ir::reduce(reduce->combine, parts, axes, false);
  });
}

}  // namespace quench::passes
