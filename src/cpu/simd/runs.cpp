#include "cpu/simd/runs.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cpu/simd/simd.h"

namespace quench::cpu {
namespace {

/// Calls `work` with the width as a constant.
template <typename Work>
void with_width(int width, Work work) {
  if (width == 4) return work(std::integral_constant<int64_t, 4>());
  if (width == 8) return work(std::integral_constant<int64_t, 8>());
  if (width == 2) return work(std::integral_constant<int64_t, 2>());
  work(std::integral_constant<int64_t, 1>());
}

template <int64_t width, bool writes>
class Mover {
 public:
  using Memory = std::conditional_t<writes, std::byte*, const std::byte*>;
  using LaneBytes = std::conditional_t<writes, const std::byte*, std::byte*>;

  Mover(const Runs& runs, Memory memory, LaneBytes lanes)
      : runs_(runs), memory_(memory), lanes_(lanes) {}

  void move_all() const {
    if (runs_.length == 1) return move_single_lanes();
    for (int64_t run = 0; run < runs_.count; ++run) {
      const int64_t first = run * runs_.length;
      if (runs_.mask != nullptr && runs_.mask_per_lane) {
        move_spans(runs_.starts[run], first);
      } else if (runs_.mask != nullptr && runs_.mask[run] == 0) {
        skip(first, runs_.length);
      } else if (runs_.offsets != nullptr) {
        gather(run);
      } else if (const int64_t adjacent = adjacent_runs(run); adjacent > 1) {
        transpose(runs_.starts[run], first, adjacent);
        run += adjacent - 1;
      } else {
        move(runs_.starts[run], first, runs_.length);
      }
    }
  }

 private:
  static void copy(Memory memory, LaneBytes lanes, int64_t bytes) {
    if constexpr (writes) {
      std::memcpy(memory, lanes, bytes);
    } else {
      std::memcpy(lanes, memory, bytes);
    }
  }

  void skip(int64_t lane, int64_t count) const {
    if constexpr (!writes) std::memset(lanes_ + lane * width, 0, count * width);
  }

  void move(int64_t start, int64_t lane, int64_t count) const {
    const Memory memory = memory_ + start * width;
    const LaneBytes lanes = lanes_ + lane * width;
    const int64_t stride = runs_.stride;
    if (stride == 1) return copy(memory, lanes, count * width);
    for (int64_t i = 0; i < count; ++i) copy(memory + i * stride * width, lanes + i * width, width);
  }

  /// An enlarged image has the same run several times in a row.
  void gather(int64_t run) const {
    if constexpr (!writes) {
      const int64_t length = runs_.length;
      const int64_t start = runs_.starts[run];
      std::byte* const lanes = lanes_ + run * length * width;
      if (run > 0 && runs_.mask == nullptr && start == runs_.starts[run - 1]) {
        return copy(lanes - length * width, lanes, length * width);
      }
      const int64_t* const offsets = runs_.offsets;
      const std::byte* const memory = memory_;
#pragma GCC unroll 8
      for (int64_t i = 0; i < length; ++i) {
        copy(memory + (start + offsets[i]) * width, lanes + i * width, width);
      }
    }
  }

  void move_single_lanes() const {
    for (int64_t lane = 0; lane < runs_.count; ++lane) {
      if (runs_.mask == nullptr || runs_.mask[lane] != 0) {
        copy(memory_ + runs_.starts[lane] * width, lanes_ + lane * width, width);
      } else {
        skip(lane, 1);
      }
    }
  }

  /// Moves one run, in stretches on which its mask does not change.
  void move_spans(int64_t start, int64_t first) const {
    const uint8_t* mask = runs_.mask + first;
    for (int64_t at = 0; at < runs_.length;) {
      const void* change = std::memchr(mask + at, mask[at] ^ 1, runs_.length - at);
      const int64_t end = change ? static_cast<const uint8_t*>(change) - mask : runs_.length;
      if (mask[at] != 0) {
        move(start + at * runs_.stride, first + at, end - at);
      } else {
        skip(first + at, end - at);
      }
      at = end;
    }
  }

  /// How many strided runs, from this one on, lie side by side in memory.
  int64_t adjacent_runs(int64_t run) const {
    if (runs_.stride == 1) return 1;
    int64_t end = run + 1;
    while (end < runs_.count && runs_.starts[end] == runs_.starts[end - 1] + 1 &&
           (runs_.mask == nullptr || runs_.mask[end] != 0)) {
      ++end;
    }
    return end - run;
  }

  void transpose(int64_t start, int64_t lane, int64_t count) const {
    const Memory memory = memory_ + start * width;
    const LaneBytes lanes = lanes_ + lane * width;
    const int64_t length = runs_.length;
    const int64_t stride = runs_.stride;
    if constexpr (width != 4) {
      for (int64_t i = 0; i < length; ++i) {
        for (int64_t run = 0; run < count; ++run) {
          copy(memory + (i * stride + run) * width, lanes + (run * length + i) * width, width);
        }
      }
    } else if constexpr (writes) {
      simd().transpose(lanes, length, memory, stride, count, length);
    } else {
      simd().transpose(memory, stride, lanes, length, length, count);
    }
  }

  const Runs runs_;
  const Memory memory_;
  const LaneBytes lanes_;
};

/// Advances `from` and `to` over what it has read and written.
template <int64_t width>
void spread(std::span<const BroadcastAxis> axes, const std::byte*& from, std::byte*& to) {
  const auto [extent, repeats] = axes.front();
  std::byte* const first = to;
  if (axes.size() == 1 && repeats) {
    std::byte element[width];
    std::memcpy(element, from, width);
    for (int64_t i = 0; i < extent; ++i) std::memcpy(first + i * width, element, width);
    from += width;
    to += extent * width;
  } else if (axes.size() == 1) {
    to = std::copy_n(from, extent * width, first);
    from += extent * width;
  } else if (repeats) {
    spread<width>(axes.subspan(1), from, to);
    const std::byte* const end = first + (to - first) * extent;
    while (to < end) to = std::copy_n(first, std::min(to - first, end - to), to);
  } else {
    for (int64_t i = 0; i < extent; ++i) spread<width>(axes.subspan(1), from, to);
  }
}

}  // namespace

void read_runs(int width, const Runs& runs, const std::byte* memory, std::byte* lanes) {
  with_width(width, [&](auto size) { Mover<size(), false>(runs, memory, lanes).move_all(); });
}

void write_runs(int width, const Runs& runs, std::byte* memory, const std::byte* lanes) {
  with_width(width, [&](auto size) { Mover<size(), true>(runs, memory, lanes).move_all(); });
}

void broadcast(int width, std::span<const BroadcastAxis> axes, const std::byte* from,
               std::byte* to) {
  with_width(width, [&](auto size) { spread<size()>(axes, from, to); });
}

}  // namespace quench::cpu
