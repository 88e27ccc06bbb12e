#include "schedule/embedding.h"

#include <algorithm>
#include <numeric>

namespace quench {

std::optional<Embedding> embed_slice(const Expr& offset, const Expr& size, const Expr& element,
                                     const Expr& tensor_size) {
  if (offset.variable_mask() > 1) return std::nullopt;  // A gather.
  const Digits digits = split_into_digits({size}, {offset});
  Expr start = join_digits(substitute(offset, digits.index));
  std::vector<Expr> strides;
  for (int digit = 0; digit < std::ssize(digits.sizes); ++digit) {
    const auto stride = stride_of(start, digit);
    if (!stride || stride->has_variables() || !provably_less(0, *stride)) return std::nullopt;
    strides.push_back(*stride);
    start = substitute(start, digit, 0);
  }
  // Neighbours must stay neighbours, or the slice's own accesses would be scattered.
  if (strides.empty() || strides.back() != 1 || start.has_variables()) return std::nullopt;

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
    if (!provably_nonnegative(first) ||
        !provably_nonnegative(*room - first - digits.sizes[digit])) {
      return std::nullopt;
    }
    index[digit] = digit_of(element) - first;
    add_bounds(embedding.guard, index[digit], digits.sizes[digit]);
  }
  embedding.position = flatten(index, digits.sizes);
  return embedding;
}

}  // namespace quench
