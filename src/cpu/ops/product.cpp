#include "cpu/ops/product.h"

#include <algorithm>

namespace quench::cpu {
namespace {

/// A block's rows and results stay in the second-level cache, and a stretch of one panel in the
/// first.
constexpr int64_t most_block_rows = 144;
constexpr int64_t most_block_columns = 256;
constexpr int64_t most_depth = 256;
constexpr int64_t least_block_rows = 24;

struct Blocking {
  int64_t rows = 0;
  int64_t columns = 0;
};

Blocking choose_blocking(const Results& results) {
  const int64_t panel = std::max(simd().panel_width, results.column_multiple);
  const int64_t most_columns = results.by_whole_rows ? 4 * most_block_columns : most_block_columns;
  const int64_t columns = even_extent(results.columns, most_columns, panel);
  const int64_t most_rows = most_block_rows / divide_up(columns, most_block_columns);
  Blocking block{even_extent(results.rows, most_rows, kernel_rows), columns};
  const auto items = [&] {
    return results.problems * divide_up(results.rows, block.rows) *
           divide_up(results.columns, block.columns);
  };
  // A multiplication costs a fraction of an operation on a tile, but few rows wait for memory.
  const double rows = static_cast<double>(std::max<int64_t>(results.rows, 2 * kernel_rows));
  const int64_t wanted = item_count_for(static_cast<double>(results.problems * results.columns) *
                                        rows * (static_cast<double>(results.depth) / 4 + 2));
  while (items() < wanted) {
    const bool can_cut_rows = block.rows >= 2 * least_block_rows;
    const bool is_wide = block.columns > block.rows && !results.by_whole_rows;
    if (block.columns > panel && (is_wide || !can_cut_rows)) {
      block.columns = even_extent(results.columns, std::max(block.columns / 2, panel), panel);
    } else if (can_cut_rows) {
      block.rows = even_extent(results.rows, block.rows / 2, kernel_rows);
    } else {
      break;
    }
  }
  return block;
}

/// Takes the columns from `first` to `last`, a stretch of depth at a time.
void multiply_panels(const PanelProduct& block, int64_t first, int64_t last) {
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
      for (int64_t column = first; column < last; column += width) {
        call.b = block.b + start + column / width * panel_size;
        call.c = block.c + column;
        call.columns = std::min(width, block.columns - column);
        call.upcoming = column + width < block.columns ? call.b + panel_size
                        : end < panel_size             ? block.b + end
                                                       : block.upcoming;
        const bool finishes = block.finish != nullptr && segment + segments >= a.segments &&
                              skip + length >= a.length;
        const Finish finish = finishes ? block.finish->from(0, column) : Finish();
        call.finish = finishes ? &finish : nullptr;
        kernels.multiply(call);
      }
      call.accumulate = true;
    }
  }
}

}  // namespace

void multiply_block(const PanelProduct& block) {
  // Few rows wait for the weights, which come fastest in the order that they lie in.
  const int64_t step = block.a.count <= kernel_rows ? simd().panel_width : block.columns;
  for (int64_t column = 0; column < block.columns; column += step) {
    multiply_panels(block, column, std::min(column + step, block.columns));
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
  const Blocking block = choose_blocking(results);
  const int64_t row_blocks = divide_up(results.rows, block.rows);
  const int64_t column_blocks = divide_up(results.columns, block.columns);

  frame.for_each(results.problems * row_blocks * column_blocks, [&](int64_t item,
                                                                    Scratch& scratch) {
    const int64_t problem = item / column_blocks / row_blocks;
    const int64_t row = item / column_blocks % row_blocks * block.rows;
    const int64_t column = item % column_blocks * block.columns;
    const int64_t rows = std::min(block.rows, results.rows - row);
    const int64_t columns = std::min(block.columns, results.columns - column);

    const int64_t first_row = row + (results.side_by_side ? 0 : problem * results.rows);
    const int64_t first_column = column + (results.side_by_side ? problem * results.columns : 0);
    const Finish own = finish.from(first_row, first_column);
    PanelProduct sums{.a = {.count = rows}, .columns = columns, .finish = &own};
    sums.c_pitch = round_up(columns, std::max(simd().lanes, results.column_multiple));
    sums.c = scratch.take<float>(rows * sums.c_pitch);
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
  run_blocks(results, body, frame, [&](const ResultBlock& block, Scratch& scratch) {
    const int64_t rows = block.sums.a.count;
    auto* starts = scratch.take<const float*>(rows * product.segments);
    product.locate(block.problem, block.row, rows, starts, scratch);
    PanelProduct call = block.sums;
    call.a = {starts, product.segments, rows, product.segments, 0, product.length};
    call.b = panels + (block.problem * padded_columns + block.column) * depth;
    multiply_block(call);
  });
}

}  // namespace quench::cpu
