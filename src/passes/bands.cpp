// Exporters store a causal mask as a triangular constant, or as constants that fold to one.

#include <cstring>
#include <unordered_set>

#include "ir/recipes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Attention skips tiles, and a smaller mask has too few of them.
constexpr int64_t shortest_side = 65;

/// The elements whose column less row is from `first` to `last` have one value, and the others
/// have another.
struct Band {
  int64_t first;
  int64_t last;
  Scalar inside;
  Scalar outside;
};

std::optional<Band> band_of(const Tensor& matrix, int64_t rows, int64_t columns) {
  const auto same = [&](int64_t a, int64_t b, int64_t count) {
    const std::byte* start = matrix.bytes.data();
    const auto bytes = [&](int64_t elements) { return byte_size(matrix.dtype, elements); };
    return std::memcmp(start + bytes(a), start + bytes(b), bytes(count)) == 0;
  };
  const auto on_diagonal = [&](int64_t offset) { return offset < 0 ? -offset * columns : offset; };
  const int64_t corner = on_diagonal(1 - rows);
  int64_t first = 1 - rows;
  while (first < columns && same(on_diagonal(first), corner, 1)) ++first;
  if (first == columns) return std::nullopt;
  int64_t end = first;
  while (end < columns && same(on_diagonal(end), on_diagonal(first), 1)) ++end;
  for (int64_t offset = end; offset < columns; ++offset) {
    if (!same(on_diagonal(offset), corner, 1)) return std::nullopt;
  }
  for (int64_t row = 1; row < rows; ++row) {
    if (!same(row * columns + 1, (row - 1) * columns, columns - 1)) return std::nullopt;
  }
  return Band{first, end - 1, matrix.get(on_diagonal(first)), matrix.get(corner)};
}

Value as_formula(Value constant) {
  if (constant->rank() < 2) return nullptr;
  const Tensor& tensor = constant->as<op::Constant>()->peek();
  const int64_t rows = tensor.dims.rbegin()[1];
  const int64_t columns = tensor.dims.back();
  if (std::min(rows, columns) < shortest_side || tensor.size() != rows * columns) return nullptr;
  const std::optional<Band> band = band_of(tensor, rows, columns);
  if (!band) return nullptr;
  ir::pin_value(constant);

  Graph& graph = *constant->graph;
  const Index at = variables_over(constant->shape);
  const Value offset = ir::iota(graph, constant->shape, at.back() - at.rbegin()[1]);
  Value is_inside = ir::less_equal(band->first, offset);
  if (band->last < columns - 1) {
    is_inside = ir::apply(ScalarOp::bit_and, {is_inside, ir::less_equal(offset, band->last)});
  }
  return ir::select(is_inside, ir::scalar(graph, tensor.dtype, band->inside),
                    ir::scalar(graph, tensor.dtype, band->outside));
}

/// The values from which attention's biases come, through views and pointwise operations.
std::unordered_set<Value> behind_biases(const Graph& graph) {
  std::unordered_set<Value> found;
  const std::vector<Value> nodes = graph.live_nodes();
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) {
    if (node->is<op::Attention>()) found.insert(node->operands.back());
    if (found.contains(node) && (node->is<op::Pointwise>() || node->is<op::Reindex>())) {
      found.insert(node->operands.begin(), node->operands.end());
    }
  });
  return found;
}

}  // namespace

void recognise_bands(Graph& graph, const PassOptions& /*options*/) {
  const std::unordered_set<Value> masks = behind_biases(graph);
  if (masks.empty()) return;
  rewrite(graph, [&](const Site& site) {
    const bool is_stored_mask = site.node->is<op::Constant>() && masks.contains(site.original);
    return is_stored_mask ? as_formula(site.node) : nullptr;
  });
}

}  // namespace quench::passes
