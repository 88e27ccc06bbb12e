// Operators that keep as many elements as the data says, and are too sequential to be kernels.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "import/ops/indexing.h"

namespace quench::importer {
namespace {

using Tensors = std::vector<Tensor>;

/// The least and the greatest coordinate on one axis, then on the other.
using Box = std::array<float, 4>;

float float_at(const Tensor& tensor, int64_t position) {
  return static_cast<float>(to_double(tensor.get(position)));
}

Box box_at(const Tensor& boxes, int64_t position, bool centred) {
  Box box;
  for (int axis = 0; axis < 2; ++axis) {
    const float a = float_at(boxes, position * 4 + axis);
    const float b = float_at(boxes, position * 4 + axis + 2);
    box[axis * 2] = centred ? a - b / 2 : std::min(a, b);
    box[axis * 2 + 1] = centred ? a + b / 2 : std::max(a, b);
  }
  return box;
}

bool overlap_beyond(const Box& a, const Box& b, float threshold) {
  const float height = std::min(a[1], b[1]) - std::max(a[0], b[0]);
  const float width = std::min(a[3], b[3]) - std::max(a[2], b[2]);
  if (height <= 0 || width <= 0) return false;
  const auto area = [](const Box& box) { return (box[1] - box[0]) * (box[3] - box[2]); };
  return height * width / (area(a) + area(b) - height * width) > threshold;
}

/// Operands: the boxes; the candidates' scores, and their rising positions among all scores; the
/// number of classes; the most to keep of a class; and the threshold of overlap.
Tensors suppress(const Tensors& operands, bool centred) {
  const Tensor& scores = operands[1];
  const Tensor& positions = operands[2];
  const int64_t count = operands[0].dims[1];
  const int64_t classes = to_integer(operands[3].get(0));
  const int64_t most = to_integer(operands[4].get(0));
  const float threshold = float_at(operands[5], 0);

  Dims selected;
  for (int64_t next = 0, end = positions.size(); next < end;) {
    const int64_t row = to_integer(positions.get(next)) / count;
    std::vector<std::pair<float, int64_t>> candidates;  // Best first, once sorted.
    for (; next < end && to_integer(positions.get(next)) / count == row; ++next) {
      const float score = float_at(scores, next);
      if (!std::isnan(score))
        candidates.emplace_back(-score, to_integer(positions.get(next)) % count);
    }
    std::ranges::sort(candidates);
    std::vector<Box> kept;
    for (const auto& [score, i] : candidates) {
      if (std::ssize(kept) >= most) break;
      const Box box = box_at(operands[0], row / classes * count + i, centred);
      const auto hides_it = [&](const Box& better) {
        return overlap_beyond(better, box, threshold);
      };
      if (std::ranges::any_of(kept, hides_it)) continue;
      kept.push_back(box);
      selected.insert(selected.end(), {row / classes, row % classes, i});
    }
  }
  return {Tensor::of_integers({std::ssize(selected) / 3, 3}, selected)};
}

Value non_max_suppression(const OnnxNode& node) {
  const Value scores = node.input_of_rank(1, 3);
  const auto setting = [&](int i, DType dtype) {
    return node.has_input(i) ? cast(node.scalar_input(i), dtype) : scalar(node.graph(), dtype, 0.0);
  };
  // A detector's threshold leaves very few of its scores, so only those go to the host.
  const Value all = reshape(scores, {scores->size()});
  const Value positions =
      node.has_input(4)
          ? true_positions(node.flow(), less(setting(4, DType::f32), cast(all, DType::f32)))
          : count_up(node.graph(), all->size());
  const std::vector<Value> operands = {
      with_shape(node.input(0), {scores->shape[0], scores->shape[2], 4}, "the boxes"),
      take(all, 0, positions),
      positions,
      size_value(node.graph(), scores->shape[1]),
      setting(2, DType::i64),
      setting(3, DType::f32)};
  Expr per_class = scores->shape[2];
  if (const std::optional<Expr> most = node.flow().known(operands[4])) {
    per_class = min(per_class, max(*most, 0));
  }
  const bool centred = node.flag("center_point_box");
  const Expectation rows = Expectation::up_to(scores->shape[0] * scores->shape[1] * per_class);
  return node.flow().call([centred](const Tensors& x) { return suppress(x, centred); }, operands,
                          {{DType::i64, {rows, Expr(3)}}})[0];
}

/// NaN is the greatest value, and equals itself.
bool comes_before(Scalar a, Scalar b, DType dtype) {
  if (is_float(dtype)) {
    return !std::isnan(to_double(a)) && (std::isnan(to_double(b)) || to_double(a) < to_double(b));
  }
  if (is_signed(dtype)) return to_integer(a) < to_integer(b);
  return static_cast<uint64_t>(to_integer(a)) < static_cast<uint64_t>(to_integer(b));
}

/// For each distinct row of a matrix, where it first is and how often; and for each row, which of
/// the distinct ones it is.
Tensors distinct_rows(const Tensor& rows, bool sorted) {
  const int64_t width = rows.dims[1];
  const auto before = [&](int64_t a, int64_t b) {
    for (int64_t i = 0; i < width; ++i) {
      const Scalar x = rows.get(a * width + i);
      const Scalar y = rows.get(b * width + i);
      if (comes_before(x, y, rows.dtype)) return true;
      if (comes_before(y, x, rows.dtype)) return false;
    }
    return false;
  };
  Dims order(rows.dims[0]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, before);
  std::vector<Dims> groups;
  for (const int64_t row : order) {
    if (groups.empty() || before(groups.back()[0], row)) groups.emplace_back();
    groups.back().push_back(row);
  }
  if (!sorted) std::ranges::sort(groups);

  Dims firsts;
  Dims counts;
  Dims inverse(order.size());
  for (const Dims& group : groups) {
    for (const int64_t row : group) inverse[row] = std::ssize(firsts);
    firsts.push_back(group[0]);
    counts.push_back(std::ssize(group));
  }
  return {Tensor::of_integers({std::ssize(groups)}, firsts),
          Tensor::of_integers({std::ssize(groups)}, counts),
          Tensor::of_integers({std::ssize(order)}, inverse)};
}

Outputs unique(const OnnxNode& node) {
  const Value x =
      node.has("axis") ? node.input(0) : reshape(node.input(0), {node.input(0)->size()});
  const int axis = node.axis(x->rank(), 0);
  const Value rows = merge_axes(move_axis(x, axis, 0), 1, x->rank());
  const bool sorted = node.flag("sorted", true);
  const ControlFlow::ResultType distinct = {DType::i64, {Expectation::up_to(rows->shape[0])}};
  const std::vector<Value> found =
      node.flow().call([sorted](const Tensors& given) { return distinct_rows(given[0], sorted); },
                       {rows}, {distinct, distinct, {DType::i64, {rows->shape[0]}}});
  return {take(x, axis, found[0]), found[0], found[2],
          with_shape(found[1], found[0]->shape, "the counts")};
}

}  // namespace

Operators selection_operators() {
  return {{"NonMaxSuppression", non_max_suppression}, {"Unique", unique, Types::moved}};
}

}  // namespace quench::importer
