#include "cpu/step/cuts.h"

#include <algorithm>

#include "base/parallel.h"

namespace quench::cpu {

Cut best_cut(const RowWork& work) {
  // Threads are never equally fast, and the others wait for this part of the slowest's last item.
  constexpr double straggling = 0.6;
  const int64_t threads = thread_count();
  const int64_t units = divide_up(work.rows, work.row_multiple);
  const auto cut_into = [&](int64_t blocks) {
    const int64_t each = divide_up(units, blocks);
    const int64_t items = work.pieces * divide_up(units, each);
    const int64_t rows = each * work.row_multiple;
    const bool forks = items > 1 && threads > 1;
    const double rounds = static_cast<double>(divide_up(items, threads)) + (forks ? straggling : 0);
    const double item = static_cast<double>(std::min(rows, work.rows)) * work.row_time;
    return Cut{rows, rounds * (item + work.item_time) + (forks ? fork_time : 0)};
  };
  const int64_t fewest = divide_up(units, std::max<int64_t>(work.most_rows / work.row_multiple, 1));
  Cut best = cut_into(fewest);
  if (threads == 1 || fewest == units) return best;
  // The best has as many items as some number of rounds can take.
  const int64_t rounds = divide_up(work.pieces * fewest, threads);
  for (const int64_t more : {0, 1, 3}) {
    const Cut cut = cut_into(std::clamp((rounds + more) * threads / work.pieces, fewest, units));
    if (cut.time < best.time) best = cut;
  }
  return best;
}

}  // namespace quench::cpu
