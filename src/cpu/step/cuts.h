#pragma once

#include <cstdint>

/// Cutting work into items for the threads. Times are rough, and count multiplications.
namespace quench::cpu {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/// Waking the other threads, and waiting for them.
inline constexpr double fork_time = 120e3;
/// Reading a float that is not in this core's caches, where that was not foreseen.
inline constexpr double fetch_time = 16;
/// What stays in a core's second-level cache.
inline constexpr int64_t cached_floats = 1 << 18;

/// Independent pieces that each have the same rows.
struct RowWork {
  int64_t pieces = 1;
  int64_t rows = 0;
  int64_t most_rows = 0;     ///< In one item.
  int64_t row_multiple = 1;  ///< Of the first row of each item.
  double row_time = 0;
  double item_time = 0;  ///< What an item takes however few its rows.
};

struct Cut {
  int64_t rows = 0;  ///< In each item but a piece's last.
  double time = 0;   ///< Until the last thread is done.
};

/// The cut that ends soonest. There must be some work.
Cut best_cut(const RowWork& work);

}  // namespace quench::cpu
