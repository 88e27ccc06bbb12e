#include "cpu/ops/product.h"

#include <algorithm>

namespace quench::cpu {
namespace {

constexpr int64_t most_block_columns = 256;
/// A stretch of one panel stays in the first-level cache.
constexpr int64_t most_depth = 256;

Cut cut_rows(const Results& results, int64_t block_columns) {
  constexpr double finishing_time = 16;  // Of one sum.
  constexpr double starting_time = 30e3;
  const auto columns = static_cast<double>(block_columns);
  const auto depth = static_cast<double>(results.depth);
  // The weights are fetched ahead, so only few rows wait for all of them.
  const double weights_time = columns * depth * fetch_time / 2;
  return best_cut({.pieces = results.problems * divide_up(results.columns, block_columns),
                   .rows = results.rows,
                   .most_rows = results.most_rows / divide_up(block_columns, most_block_columns),
                   .row_multiple = results.rows > 4 * results.most_rows
                                       ? std::max<int64_t>(results.row_multiple, kernel_rows)
                                       : results.row_multiple,
                   .row_time = results.by_whole_rows
                                   ? (columns + 32) * (3 * depth + 2 * finishing_time)
                                   : columns * (depth + finishing_time) + depth * fetch_time,
                   .item_time = starting_time + weights_time});
}

/// Takes the columns from `first` to `last`, a stretch of depth at a time.
void multiply_panels(const PanelProduct& block, int64_t first, int64_t last, bool is_cached) {
  const Simd& kernels = simd();
  const IndirectRows& a = block.a;
  const int64_t width = kernels.panel_width;
  const int64_t panel_size = a.segments * a.length * width;
  const int64_t length = even_extent(a.length, most_depth);
  const int64_t segments = even_extent(a.segments, most_depth / length, 1);

  PanelProduct call = block;
  call.b_pitch = width;
  for (int64_t segment = 0; segment < a.segments; segment += segments) {
    call.a.starts = a.starts + segment;
    call.a.segments = std::min(segments, a.segments - segment);
    for (int64_t skip = 0; skip == 0 || skip < a.length; skip += length) {
      call.a.skip = skip;
      call.a.length = std::min(length, a.length - skip);
      const int64_t start = (segment * a.length + skip) * width;
      const int64_t end = start + call.a.segments * call.a.length * width;
      for (int64_t column = first; column < last; column += call.columns) {
        const bool takes_two = is_cached && a.count == 1 && column + 2 * width <= last;
        call.b = block.b + start + column / width * panel_size;
        call.c = block.c + column;
        call.columns = takes_two ? 2 * width : std::min(width, block.columns - column);
        call.upcoming = column + width < block.columns ? call.b + panel_size
                        : end < panel_size             ? block.b + end
                                                       : block.upcoming;
        if (is_cached) call.upcoming = nullptr;
        const bool finishes = block.finish != nullptr && segment + segments >= a.segments &&
                              skip + length >= a.length;
        const Finish finish = finishes ? block.finish->from(0, column) : Finish();
        call.finish = finishes ? &finish : nullptr;
        takes_two ? kernels.multiply_row(call, panel_size) : kernels.multiply(call);
      }
      call.accumulate = true;
    }
  }
}

}  // namespace

Blocking::Blocking(const Results& results) : results_(results) {
  const int64_t panel = std::max(simd().panel_width, results.column_multiple);
  const int64_t most_columns = results.by_whole_rows ? 4 * most_block_columns : most_block_columns;
  columns_ = even_extent(results.columns, most_columns, panel);
  cut_ = cut_rows(results, columns_);
  for (int64_t columns = columns_; columns > panel && thread_count() > 1;) {
    columns = even_extent(results.columns, std::max(columns * 3 / 4, panel), panel);
    if (const Cut cut = cut_rows(results, columns); cut.time < cut_.time) {
      cut_ = cut;
      columns_ = columns;
    }
  }
  row_blocks_ = divide_up(results.rows, cut_.rows);
  column_blocks_ = divide_up(results.columns, columns_);
  // A thread takes consecutive blocks, which should share the larger operand.
  goes_down_ = columns_ > cut_.rows && row_blocks_ < thread_count() && !results.by_whole_rows;
}

BlockPlace Blocking::operator[](int64_t item) const {
  const int64_t within = item % (row_blocks_ * column_blocks_);
  const int64_t row = (goes_down_ ? within % row_blocks_ : within / column_blocks_) * cut_.rows;
  const int64_t column = (goes_down_ ? within / row_blocks_ : within % column_blocks_) * columns_;
  return {item / (row_blocks_ * column_blocks_), row, column,
          std::min(cut_.rows, results_.rows - row), std::min(columns_, results_.columns - column)};
}

void multiply_block(const PanelProduct& block, bool is_cached) {
  // Few rows wait for the weights, which come fastest in the order that they lie in.
  const int64_t step =
      block.a.count <= kernel_rows && !is_cached ? simd().panel_width : block.columns;
  for (int64_t column = 0; column < block.columns; column += step) {
    multiply_panels(block, column, std::min(column + step, block.columns), is_cached);
  }
}

Strided as_float_rows(StepList& steps, const Strided& operand) {
  const bool adjacent = operand.strides.back() == 1 || operand.shape.back() == 1;
  if (adjacent && steps.buffers()[operand.buffer].dtype == DType::f32) return operand;
  Shape stored = operand.shape;
  Strided dense{0, 0, operand.shape, Shape(stored.size())};
  Expr stride = 1;
  for (size_t axis = stored.size(); axis-- > 0;) {
    if (operand.strides[axis] == 0 && axis + 1 != stored.size()) {
      stored[axis] = 1;
    } else {
      dense.strides[axis] = stride;
      stride = stride * stored[axis];
    }
  }
  dense.buffer =
      steps.gather(stored, access_of({operand.buffer, operand.offset, stored, operand.strides}));
  return dense;
}

std::pair<Shape, Access> panels_of(const Strided& b, int64_t panel_width) {
  const size_t n = b.shape.size() - 2;
  Shape packed = b.shape;
  packed[n] = ceil_div(b.shape[n], panel_width);
  packed.emplace_back(panel_width);
  Index index = variables_over(packed);
  index[n] = index[n] * panel_width + index.back();

  Access source{b.buffer, b.offset};
  for (size_t axis = 0; axis < b.shape.size(); ++axis) {
    source.offset = source.offset + index[axis] * b.strides[axis];
  }
  add_condition(source.guard, b.shape[n] - 1 - index[n]);
  return {packed, source};
}

int pack_panels(StepList& steps, const Strided& b, int64_t panel_width) {
  const auto [shape, source] = panels_of(b, panel_width);
  return steps.gather(shape, source);
}

void run_blocks(const Results& results, const Epilogue& body, const Frame& frame,
                const std::function<void(const ResultBlock&, Scratch&)>& compute) {
  if (results.problems == 0 || results.rows == 0 || results.columns == 0) return;
  const BoundProgram rest(body.rest(), frame.symbols, frame.buffers);
  const Finish finish = body.finish(frame);
  const Blocking blocks(results);
  frame.for_each(blocks.count(), [&](int64_t item, Scratch& scratch) {
    const auto [problem, row, column, rows, columns] = blocks[item];
    const int64_t first_row = row + (results.side_by_side ? 0 : problem * results.rows);
    const int64_t first_column = column + (results.side_by_side ? problem * results.columns : 0);
    const Finish own = finish.from(first_row, first_column);
    PanelProduct sums{.a = {.count = rows}, .columns = columns, .finish = &own};
    sums.c_pitch = round_up(columns, std::max(simd().lanes, results.column_multiple));
    sums.c = scratch.take<float>(round_up(rows, results.row_multiple) * sums.c_pitch);
    compute({problem, row, column, sums}, scratch);
    if (body.is_all_in_kernel()) return;
    TileRunner(rest, scratch)
        .sweep({{first_row, rows, sums.c_pitch}, {first_column, columns, 1}}, sums.c);
  });
}

void FloatPanels::multiply(const Product<float>& product, const Epilogue& body,
                           const Frame& frame) const {
  const auto* panels = reinterpret_cast<const float*>(frame.buffers[buffer_]);
  const int64_t depth = product.segments * product.length;
  const int64_t padded_columns = round_up(product.columns, simd().panel_width);
  const Results results{product.problems, product.rows, product.columns, depth,
                        product.side_by_side};
  // A recurrent layer's steps find their weights where the last one left them.
  const bool is_cached = product.rows <= 2 && product.problems * padded_columns * depth <=
                                                  cached_floats * thread_count();
  run_blocks(results, body, frame, [&](const ResultBlock& block, Scratch& scratch) {
    const int64_t rows = block.sums.a.count;
    auto* starts = scratch.take<const float*>(rows * product.segments);
    product.locate(block.problem, block.row, rows, starts, scratch);
    PanelProduct call = block.sums;
    call.a = {starts, product.segments, rows, product.segments, 0, product.length, product.zeros};
    call.b = panels + (block.problem * padded_columns + block.column) * depth;
    multiply_block(call, is_cached);
  });
}

}  // namespace quench::cpu
