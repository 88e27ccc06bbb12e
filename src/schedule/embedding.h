#pragma once

#include <optional>

#include "shape/shape.h"

namespace quench {

/// How a small loop rides on a larger one: where the guard holds, it does its element `position`.
struct Embedding {
  Expr position;
  Guard guard;
  /// Whether it has an element for each two columns. The position is then valid in both, and the
  /// guard picks the even one.
  bool is_paired = false;
  /// If not 0, it has an element for every column, and those of two adjacent ones lie this far
  /// apart.
  int64_t pair_distance = 0;

  bool may_read_partners() const { return is_paired || pair_distance > 0; }
  bool operator==(const Embedding&) const = default;
};

/// Element i of a loop over `size` reads a larger tensor at `offset`, in which i is variable 0. If
/// that is a slice, gives the embedding in a loop that is at the tensor's `element`. The small
/// loop's neighbours must lie `neighbour_step` apart there.
std::optional<Embedding> embed_slice(const Expr& offset, const Expr& size, const Expr& element,
                                     const Expr& tensor_size, const Expr& neighbour_step = 1);

}  // namespace quench
