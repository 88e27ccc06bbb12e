#include "cuda/libraries/matrices.h"

#include <array>

namespace quench::cuda {
namespace {

enum Operand : std::uint8_t { of_a, of_b, of_result, of_residual, operand_count };

struct Axis {
  int64_t size = 1;
  std::array<int64_t, operand_count> strides = {};
};

/// Makes `inner` cover `outer` too, if their strides line up in every operand.
bool absorb(Axis& inner, const Axis& outer) {
  if (outer.size == 1) return true;
  if (inner.size == 1) {
    inner = outer;
    return true;
  }
  for (int operand = 0; operand < operand_count; ++operand) {
    if (outer.strides[operand] != inner.strides[operand] * inner.size) return false;
  }
  inner.size *= outer.size;
  return true;
}

struct Extent {
  int64_t size;
  int64_t stride;
};

/// Lines may not overlap.
std::optional<MatrixLayout> layout_of(Extent first, Extent second, int64_t batch_stride) {
  for (const bool transposed : {false, true}) {
    const Extent& along = transposed ? first : second;
    const Extent& across = transposed ? second : first;
    const int64_t line_stride = across.size == 1 ? along.size : across.stride;
    if ((along.size == 1 || along.stride == 1) && line_stride >= along.size) {
      return MatrixLayout{transposed, line_stride, batch_stride};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Matrices> as_matrices(const View& a, const View& b, const Epilogue& epilogue) {
  const View& result = epilogue.result;
  const View& residual = epilogue.residual ? *epilogue.residual : result;
  const auto axis_at = [&](size_t i) {
    return Axis{result.dims[i],
                {a.strides[i], b.strides[i], result.strides[i], residual.strides[i]}};
  };
  const size_t row_axis = result.dims.size() - 2;
  Axis rows = axis_at(row_axis);
  rows.strides[of_b] = 0;
  Axis batch;
  for (size_t i = row_axis; i-- > 0;) {
    const Axis axis = axis_at(i);
    const bool joins_rows = axis.strides[of_b] == 0 && absorb(rows, axis);
    if (!joins_rows && !absorb(batch, axis)) return std::nullopt;
  }

  const int64_t n = result.dims.back();
  const int64_t k = a.dims.back();
  const auto by_rows = [&](Operand operand, int64_t size, const View& view) {
    return layout_of({rows.size, rows.strides[operand]}, {size, view.strides.back()},
                     batch.strides[operand]);
  };
  const auto a_layout = by_rows(of_a, k, a);
  const auto b_layout =
      layout_of({n, b.strides[row_axis]}, {k, b.strides.back()}, batch.strides[of_b]);
  const auto result_layout = by_rows(of_result, n, result);
  const auto residual_layout = by_rows(of_residual, n, residual);
  if (!a_layout || !b_layout || !result_layout || !residual_layout || result_layout->transposed ||
      residual_layout->transposed) {
    return std::nullopt;
  }
  return Matrices{batch.size,     rows.size,       n, k, *a_layout, *b_layout,
                  *result_layout, *residual_layout};
}

}  // namespace quench::cuda
