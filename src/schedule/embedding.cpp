#include "schedule/embedding.h"

#include <algorithm>
#include <numeric>

namespace quench {
namespace {

/// A digit of the small loop that is `high * period + low - shift`, where `high` and `low` are each
/// a digit of the tensor. A cropped pixel shuffle has these.
struct ShiftedDigit {
  int64_t shift = 0;
  int64_t period = 1;
};

ShiftedDigit shift_of(const Expr& offset, int digit, const Expr& size) {
  ShiftedDigit found;
  for_each_atom(offset, [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::floor_div || !atom.b.is_constant()) return;
    const Expr shift = atom.a - Expr::variable(digit, size);
    if (shift.is_constant() && shift.constant() >= 0) found = {shift.constant(), atom.b.constant()};
  });
  return found;
}

/// The digits of the tensor that a slice runs over, and the slice's own digits in terms of them.
struct SliceAxes {
  Shape sizes;
  Index digits;
};

SliceAxes axes_of(const Expr& offset, const Shape& digit_sizes) {
  SliceAxes axes;
  const auto add_axis = [&](const Expr& size) {
    axes.sizes.push_back(size);
    return size == 1 ? Expr() : Expr::variable(static_cast<int>(axes.sizes.size()) - 1, size);
  };
  for (int digit = 0; digit < std::ssize(digit_sizes); ++digit) {
    const auto [shift, period] = shift_of(offset, digit, digit_sizes[digit]);
    Expr value = add_axis(ceil_div(digit_sizes[digit] + shift, period)) * period - shift;
    if (period > 1) value = value + add_axis(period);
    axes.digits.push_back(value);
  }
  return axes;
}

}  // namespace

std::optional<Embedding> embed_slice(const Expr& offset, const Expr& size, const Expr& element,
                                     const Expr& tensor_size, const Expr& neighbour_step) {
  if (offset.variable_mask() > 1) return std::nullopt;  // A gather.
  const Digits digits = split_into_digits({size}, {offset});
  const Expr by_digits = join_digits(substitute(offset, digits.index));
  const SliceAxes axes = axes_of(by_digits, digits.sizes);
  Expr start = join_digits(substitute(by_digits, axes.digits));
  std::vector<Expr> strides;
  for (int digit = 0; digit < std::ssize(axes.sizes); ++digit) {
    const auto stride = stride_of(start, digit);
    if (!stride || stride->has_variables() || !provably_less(0, *stride)) return std::nullopt;
    strides.push_back(*stride);
    start = substitute(start, digit, 0);
  }
  // Neighbours must stay neighbours, or the slice's own accesses would be scattered.
  if (strides.empty() || strides.back() != neighbour_step || start.has_variables())
    return std::nullopt;

  std::vector<size_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return strides[i].hint(); });
  Embedding embedding;
  Index index(strides.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    const size_t digit = order[rank];
    const auto room = exact_div(rank == 0 ? tensor_size : strides[order[rank - 1]], strides[digit]);
    if (!room) return std::nullopt;
    const auto digit_of = [&](const Expr& position) {
      const Expr above = floor_div(position, strides[digit]);
      return rank == 0 ? above : mod(above, *room);
    };
    // A view that pads has elements outside the tensor, which its loop would never reach.
    const Expr first = digit_of(start);
    if (!provably_nonnegative(first) || !provably_nonnegative(*room - first - axes.sizes[digit])) {
      return std::nullopt;
    }
    index[digit] = digit_of(element) - first;
    add_bounds(embedding.guard, index[digit], axes.sizes[digit]);
  }
  const Expr& least_stride = strides[order.back()];
  add_bounds(embedding.guard, mod(element, least_stride) - mod(start, least_stride), 1);
  index = substitute(axes.digits, index);
  for (size_t digit = 0; digit < index.size(); ++digit) {
    const bool is_shifted = axes.digits[digit].as_atom() == nullptr;
    if (is_shifted) add_bounds(embedding.guard, index[digit], digits.sizes[digit]);
  }
  embedding.position = flatten(index, digits.sizes);
  return embedding;
}

}  // namespace quench
