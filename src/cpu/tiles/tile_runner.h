#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <vector>

#include "cpu/simd/runs.h"
#include "cpu/step/cuts.h"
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

  /// Chains see a tile as a matrix. Its columns are the innermost axis, or several short ones.
  struct Matrix {
    Axes row_axes = 0;
    Axes column_axes = 0;
    int64_t rows = 0;  ///< 0 until they are needed.
    int64_t columns = 0;
  };

  /// The memory behind an op's RowOperand, which is taken when a chain first reads that op.
  struct RowMemory {
    const std::byte** starts = nullptr;
    std::byte* spread = nullptr;
    bool is_current = false;
  };

  enum class Use : std::uint8_t { read, write, merge };

  int64_t count(Axes axes) const;
  const std::byte* data(int op) const { return values_[op]; }
  int64_t scalar(int op) const;
  Axes wide_axes(int op) const;
  const std::byte* spread(int op, Axes axes, int spare);
  void broadcast_to(int op, Axes axes, std::byte* to) const;
  Lanes lanes(int op, Axes axes, int spare);

  std::byte* map(const TileOp& op);
  void fold(const TileOp& op);
  void accumulate(const TileOp& op, bool is_whole_row);
  void load(int index);
  void store(const TileOp& op);
  void merge(const TileOp& op, const Runs& runs, const std::byte* values);

  const Matrix& matrix();
  const std::byte** row_starts(int op);
  void find_rows(int op);
  template <typename Byte>
  bool rows_in_place(const Addressing& place, const Runs& runs, Byte* absent, Byte** starts);
  void run_chain(const TileOp& op, std::byte* const* out);
  void run_chain_into(const TileOp& op, std::byte* array);

  struct Address;
  Address address_of(const Addressing& place, Axes axes) const;
  int64_t list_offsets(const Address& address, Axes axes, int64_t* offsets);
  bool locate(const Addressing& place, Axes axes, Use use, Runs& runs);
  std::byte* memory_of(const Addressing& place) const;
  std::byte* as_array(const Addressing& place, const Runs& runs) const;
  template <void (*fetch)(const void*)>
  void prefetch(const Addressing& place, const Runs& runs) const;

  void sweep_from(std::span<const WindowAxis> box, const PerAxis& extents, int axis);

  const TileProgram& program_;
  const BoundProgram& bound_;
  std::byte* memory_;
  const std::byte** values_;  ///< For each op: in its own memory, or straight in a buffer.
  std::array<Spare, 4> spares_;
  int64_t* run_starts_;
  Scratch& scratch_;
  RowOperand* row_operands_;  ///< These two for each op.
  RowMemory* row_memory_;
  Matrix matrix_;

  PerAxis start_;
  PerAxis extent_;
  Axes wide_ = 0;  ///< The axes whose extent is not 1.
  Axes moved_;
  std::span<const WindowAxis> box_;
  std::byte* window_ = nullptr;
};

/// The extent, at most `limit`, that cuts `size` most evenly, in whole vectors where it can.
int64_t even_extent(int64_t size, int64_t limit, int64_t multiple = widest_vector);

}  // namespace quench::cpu
