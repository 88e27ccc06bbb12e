#pragma once

#include <functional>

#include "cpu/ops/epilogue.h"
#include "cpu/ops/step_list.h"
#include "cpu/tiles/tile_runner.h"

/// The blocked product that serves MatMul and Conv. They differ in where its rows lie.
namespace quench::cpu {

/// The operand as f32 with its last axis adjacent: itself, or a dense copy.
Strided as_float_rows(StepList& steps, const Strided& operand);

/// A convolution's input, at the sizes of one run.
template <typename T>
struct PaddedInput {
  PaddedInput(const Strided& x, const Shape& padding, const Frame& frame)
      : data(reinterpret_cast<const T*>(frame.buffers[x.buffer]) +
             x.offset.evaluate(frame.symbols)),
        sizes(evaluate(x.shape, frame.symbols)),
        strides(evaluate(x.strides, frame.symbols)),
        pads(evaluate(padding, frame.symbols)) {}

  const T* data;
  Dims sizes;
  Dims strides;
  Dims pads;
};

/// Lays b[problems.., n, k] out as [problems.., panels, k, panel_width], padded with zeros.
int pack_panels(StepList& steps, const Strided& b, int64_t panel_width);
/// That shape, and the element of `b` at each of its indices.
std::pair<Shape, Access> panels_of(const Strided& b, int64_t panel_width);

/// An odd number of cache lines, so that rows spread over all the cache's sets.
constexpr int64_t pitch_for(int64_t columns) {
  return (divide_up(columns, widest_vector) | 1) * widest_vector;
}

/// As Simd::multiply, for any depth, and any number of columns in packed panels. The sum is always
/// cut in the same places, so the result does not depend on the other rows and columns.
/// Weights that are in the cache already are not fetched ahead, which would only slow their loads.
void multiply_block(const PanelProduct& block, bool is_cached = false);

/// The sums of independent problems, each a [rows, columns] matrix.
struct Results {
  int64_t problems = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;  ///< The terms of each sum.
  /// Whether the problems lie side by side, rather than one below the other.
  bool side_by_side = false;
  /// For sums that share no operand between columns, and so gain nothing from square blocks.
  bool by_whole_rows = false;
  /// A power of two that divides each block's first column, and the pitch of its sums.
  int64_t column_multiple = 1;
  /// What divides each block's first row, and the rows that there is room for in its sums.
  int64_t row_multiple = 1;
  /// A block's rows and results stay in the second-level cache.
  int64_t most_rows = 144;
};

/// Where a block lies among the results.
struct BlockPlace {
  int64_t problem = 0;
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

/// The blocks with which the threads end soonest. There must be some results.
class Blocking {
 public:
  explicit Blocking(const Results& results);

  double time() const { return cut_.time; }
  int64_t count() const { return results_.problems * row_blocks_ * column_blocks_; }
  BlockPlace operator[](int64_t item) const;

 private:
  Results results_;
  Cut cut_;
  int64_t columns_ = 0;
  int64_t row_blocks_ = 0;
  int64_t column_blocks_ = 0;
  bool goes_down_ = false;  ///< Whether the next block is below, rather than beside.
};

struct ResultBlock {
  int64_t problem = 0;
  int64_t row = 0;
  int64_t column = 0;
  PanelProduct sums;  ///< The block's size, where its sums go and how they are finished.
};

/// Has the threads `compute` blocks of sums, and applies the body to each while it is in cache.
void run_blocks(const Results& results, const Epilogue& body, const Frame& frame,
                const std::function<void(const ResultBlock&, Scratch&)>& compute);

/// Independent problems, each a [rows, segments x length] matrix times packed panels.
template <typename T>
struct Product {
  int64_t problems = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t segments = 1;
  int64_t length = 0;
  bool side_by_side = false;
  /// Fills `starts` with where each segment of `count` rows lies.
  std::function<void(int64_t problem, int64_t first_row, int64_t count, const T** starts,
                     Scratch& scratch)>
      locate;
  const T* zeros = nullptr;  ///< The start of a segment that is all padding.
};

/// The weights of such a product in f32.
class FloatPanels {
 public:
  using Term = float;
  static constexpr bool finishes_sums = true;

  /// `b` is [problems.., n, k].
  FloatPanels(StepList& steps, const Strided& b, Math /*math*/)
      : buffer_(pack_panels(steps, b, simd().panel_width)) {}

  /// The first operand, as multiply() reads it.
  static Strided rows_of(StepList& steps, const Strided& a) { return as_float_rows(steps, a); }
  static std::string_view tactic(std::string_view plain) { return plain; }
  int buffer() const { return buffer_; }
  void multiply(const Product<Term>& product, const Epilogue& body, const Frame& frame) const;

 private:
  int buffer_;
};

/// Counts through the indices of a shape in row-major order.
class Odometer {
 public:
  Odometer(std::span<const int64_t> sizes, int64_t position) : sizes_(sizes) {
    for (size_t axis = sizes.size(); axis-- > 0; position /= sizes[axis]) {
      index_[axis] = position % sizes[axis];
    }
  }
  int64_t operator[](size_t axis) const { return index_[axis]; }
  /// Goes no further than the end of the last axis, and then carries.
  void advance(int64_t steps) {
    index_[sizes_.size() - 1] += steps - 1;
    advance();
  }
  void advance() {
    for (size_t axis = sizes_.size(); axis-- > 0;) {
      if (++index_[axis] != sizes_[axis]) return;
      index_[axis] = 0;
    }
  }

 private:
  std::span<const int64_t> sizes_;
  PerAxis index_;
};

}  // namespace quench::cpu
