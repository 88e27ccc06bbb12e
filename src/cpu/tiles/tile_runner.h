#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <vector>

#include "cpu/simd/runs.h"
#include "cpu/step/scratch.h"
#include "cpu/tiles/tile_program.h"

namespace quench::cpu {

/// A number for each axis.
using PerAxis = std::array<int64_t, max_axes>;

/// A program with the sizes and the memory of one run.
struct BoundProgram {
  BoundProgram(const TileProgram& program, std::span<const int64_t> symbols,
               std::span<std::byte* const> buffers);

  const TileProgram& program;
  std::span<std::byte* const> buffers;
  std::vector<int64_t> parameters;
};

/// One axis of a box, and the distance between its elements in the window.
struct WindowAxis {
  int64_t start = 0;
  int64_t extent = 1;
  int64_t stride = 0;
};

/// One worker's place in the index space, and the values there.
class TileRunner {
 public:
  TileRunner(const BoundProgram& bound, Scratch& scratch);

  void move(int axis, int64_t start, int64_t extent);
  /// Forgets all values but totals, and starts the pass's accumulators afresh.
  void begin(const Pass& pass);
  /// Runs the ops whose axes have moved.
  void run(const Pass& pass);

  /// Runs a program without reductions on a box of any size, whose corner is at `window`.
  void sweep(std::span<const WindowAxis> box, void* window);
  void sweep(std::initializer_list<WindowAxis> box, void* window) {
    sweep({box.begin(), box.end()}, window);
  }

 private:
  /// An array for passing use. It remembers a broadcast, which the next tile may need again.
  struct Spare {
    std::byte* data = nullptr;
    int op = -1;
    Axes axes = 0;

    std::byte* overwrite() {
      op = -1;
      return data;
    }
  };

  int64_t count(Axes axes) const;
  const std::byte* data(int op) const { return values_[op]; }
  int64_t scalar(int op) const;
  Axes wide_axes(int op) const;
  const std::byte* spread(int op, Axes axes, int spare);
  Lanes lanes(int op, Axes axes, int spare);

  std::byte* map(const TileOp& op);
  void fold(const TileOp& op);
  void accumulate(const TileOp& op, bool is_whole_row);
  const std::byte* load(const TileOp& op);
  void store(const TileOp& op);
  void merge(const TileOp& op, const Runs& runs, const std::byte* values);

  struct Address;
  Address address_of(const Addressing& place, Axes axes) const;
  bool locate(const Addressing& place, Axes axes, bool distinct, Runs& runs);
  std::byte* memory_of(const Addressing& place) const;
  std::byte* as_array(const Addressing& place, const Runs& runs) const;

  void sweep_from(std::span<const WindowAxis> box, const PerAxis& extents, int axis);

  const TileProgram& program_;
  const BoundProgram& bound_;
  std::byte* memory_;
  const std::byte** values_;  ///< For each op: in its own memory, or straight in a buffer.
  std::array<Spare, 4> spares_;
  int64_t* run_starts_;

  PerAxis start_;
  PerAxis extent_;
  Axes wide_ = 0;  ///< The axes whose extent is not 1.
  Axes moved_;
  std::span<const WindowAxis> box_;
  std::byte* window_ = nullptr;
};

/// The extent, at most `limit`, that cuts `size` most evenly, in whole vectors where it can.
int64_t even_extent(int64_t size, int64_t limit, int64_t multiple = widest_vector);

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace quench::cpu
