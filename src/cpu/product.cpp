#include "cpu/product.h"

#include <algorithm>

namespace quench::cpu {
namespace {

/// A block's rows and results stay in the second-level cache, and a stretch of one panel in the
/// first.
constexpr int64_t most_block_rows = 144;
constexpr int64_t most_block_columns = 256;
constexpr int64_t most_depth = 256;
constexpr int64_t least_block_rows = 24;
constexpr int64_t kernel_rows = 6;

struct Blocking {
  int64_t rows = 0;
  int64_t columns = 0;
};

Blocking choose_blocking(const Product& product) {
  const int64_t panel = simd().panel_width;
  Blocking block{even_extent(product.rows, most_block_rows, kernel_rows),
                 even_extent(product.columns, most_block_columns, panel)};
  const auto items = [&] {
    return product.problems * divide_up(product.rows, block.rows) *
           divide_up(product.columns, block.columns);
  };
  // A multiplication costs a fraction of an operation on a tile, but few rows wait for memory.
  const double depth = static_cast<double>(product.segments * product.length);
  const double rows = static_cast<double>(std::max(product.rows, 2 * kernel_rows));
  const int64_t wanted = item_count_for(static_cast<double>(product.problems * product.columns) *
                                        rows * (depth / 4 + 2));
  while (items() < wanted) {
    const bool can_cut_rows = block.rows >= 2 * least_block_rows;
    if (block.columns > panel && (block.columns > block.rows || !can_cut_rows)) {
      block.columns = even_extent(product.columns, std::max(block.columns / 2, panel), panel);
    } else if (can_cut_rows) {
      block.rows = even_extent(product.rows, block.rows / 2, kernel_rows);
    } else {
      break;
    }
  }
  return block;
}

/// `call` has the block's rows, its first panel and its result. The sum is always cut in the same
/// places, so the result does not depend on the blocking.
void multiply_block(const Product& product, PanelProduct call, int64_t columns) {
  const Simd& kernels = simd();
  const int64_t width = kernels.panel_width;
  const int64_t panel_size = product.segments * product.length * width;
  const int64_t length = even_extent(product.length, most_depth);
  const int64_t segments = even_extent(product.segments, most_depth / length, 1);
  const float* const* const starts = call.a.starts;
  const float* const panels = call.b;
  float* const result = call.c;

  call.b_pitch = width;
  for (int64_t segment = 0; segment < product.segments; segment += segments) {
    call.a.starts = starts + segment;
    call.a.segments = std::min(segments, product.segments - segment);
    for (int64_t skip = 0; skip == 0 || skip < product.length; skip += length) {
      call.a.skip = skip;
      call.a.length = std::min(length, product.length - skip);
      const float* const stretch = panels + (segment * product.length + skip) * width;
      for (int64_t column = 0; column < columns; column += width) {
        call.b = stretch + column / width * panel_size;
        call.c = result + column;
        call.columns = std::min(width, columns - column);
        call.upcoming = column + width < columns
                            ? call.b + panel_size
                            : stretch + call.a.segments * call.a.length * width;
        kernels.multiply(call);
      }
      call.accumulate = true;
    }
  }
}

}  // namespace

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

int pack_panels(StepList& steps, const Strided& b, int64_t panel_width) {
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
  return steps.gather(packed, source);
}

void run_product(const Product& product, const TileProgram& body, const Frame& frame) {
  if (product.problems == 0 || product.rows == 0 || product.columns == 0) return;
  const BoundProgram bound(body, frame.symbols, frame.buffers);
  const Blocking block = choose_blocking(product);
  const int64_t row_blocks = divide_up(product.rows, block.rows);
  const int64_t column_blocks = divide_up(product.columns, block.columns);
  const int64_t depth = product.segments * product.length;
  const int64_t padded_columns = round_up(product.columns, simd().panel_width);

  frame.for_each(
      product.problems * row_blocks * column_blocks, [&](int64_t item, Scratch& scratch) {
        const int64_t problem = item / column_blocks / row_blocks;
        const int64_t row = item / column_blocks % row_blocks * block.rows;
        const int64_t column = item % column_blocks * block.columns;
        const int64_t rows = std::min(block.rows, product.rows - row);
        const int64_t columns = std::min(block.columns, product.columns - column);

        auto* starts = scratch.take<const float*>(rows * product.segments);
        product.locate(problem, row, rows, starts, scratch);
        PanelProduct call{.a = {starts, product.segments, rows, product.segments}};
        call.c_pitch = round_up(columns, widest_vector);
        call.c = scratch.take<float>(rows * call.c_pitch);
        if (product.depthwise) {
          call.a.skip = column;
          call.a.length = columns;
          call.b = product.b + column;
          call.b_pitch = product.columns;
          simd().multiply_depthwise(call);
        } else {
          call.b = product.b + (problem * padded_columns + column) * depth;
          multiply_block(product, call, columns);
        }

        const int64_t first_row = product.side_by_side ? 0 : problem * product.rows;
        const int64_t first_column = product.side_by_side ? problem * product.columns : 0;
        TileRunner(bound, scratch)
            .sweep({{first_row + row, rows, call.c_pitch}, {first_column + column, columns, 1}},
                   call.c);
      });
}

}  // namespace quench::cpu
