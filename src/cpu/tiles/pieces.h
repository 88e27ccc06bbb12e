#pragma once

#include <functional>
#include <vector>

#include "cpu/tiles/tile_program.h"

/// Giving a nest other loops.
namespace quench::cpu {

inline int rank_of(const Nest& nest) { return static_cast<int>(nest.shape.size()); }

void for_each_expr(Nest& nest, const std::function<void(Expr&)>& change);

/// The same work over other loops. `index` gives the old variables in terms of the new.
Nest reindex(Nest nest, Shape shape, const Index& index, Axes columns);

/// Cuts the nest where it passes from one part of a concat to the next. Whole, it would evaluate
/// every part in every lane, and select. Gives nothing if there is no such place worth a cut.
std::vector<Nest> cut_into_pieces(const Nest& nest);

}  // namespace quench::cpu
