#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/codegen/kernel.h"

/// Arithmetic for choosing tiles.
namespace quench::cuda {

inline constexpr int warp_size = 32;
/// The bytes that one thread can load or store at once.
inline constexpr int widest_access = 16;

inline int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }

/// For the cost models.
inline double real(int64_t count) { return static_cast<double>(count); }

/// The least power of two that reaches `count`, kept between two powers of two.
inline int power_of_two_for(int64_t count, int least, int most) {
  const auto clamped = static_cast<unsigned>(std::clamp<int64_t>(count, least, most));
  return static_cast<int>(std::bit_ceil(clamped));
}

/// The size that the request wants to be fast at; at least 1.
inline int64_t typical(const TacticRequest& request, const Expr& size) {
  return std::max<int64_t>(size.evaluate(request.symbols), 1);
}

/// Appends unless a tactic has that name: different heuristics often end at the same tiles.
inline void add_unless_known(std::vector<KernelTactic>& tactics, KernelTactic tactic) {
  if (std::ranges::find(tactics, tactic.name, &KernelTactic::name) == tactics.end()) {
    tactics.push_back(std::move(tactic));
  }
}

}  // namespace quench::cuda
