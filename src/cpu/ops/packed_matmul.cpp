// A product with packed weights. Few rows multiply them as they are expanded. For more, a stretch
// of one panel at a time is expanded into the cache, for the ordinary kernel.

#include "cpu/ops/packed_matmul.h"

#include <algorithm>

#include "base/error.h"
#include "cpu/ops/product.h"
#include "cpu/simd/packed.h"

namespace quench::cpu {
namespace {

class PackedMatMul : public Step {
  static constexpr int64_t tile = PackedSlice::tile_columns;
  /// Of k. It starts where a block does.
  static constexpr int64_t stretch = PackedFormat::most_block;

 public:
  PackedMatMul(StepList& steps, const MatMulTask& task, const Body& body)
      : a_(as_float_rows(steps, task.a)),
        columns_(task.b.shape[0].constant()),
        depth_(task.b.shape[1].constant()),
        codes_(task.b.buffer),
        weights_(task.packed.value()),
        body_(body, steps.buffers()) {
    const PackedFormat& format = weights_.format;
    ensure(format.layout == PackedFormat::Layout::words && format.tile_columns() == tile,
           "weights are packed for the CPU");
    const auto as_floats = [&](int buffer) {
      const Shape shape = {steps.buffers()[buffer].size};
      const bool is_float32 = steps.buffers()[buffer].dtype == DType::f32;
      return is_float32 ? buffer : steps.gather(shape, {buffer, variables_over(shape)[0]});
    };
    weights_.scales = as_floats(weights_.scales);
    if (weights_.zeros) weights_.zeros = as_floats(*weights_.zeros);
  }

  void run(const Frame& frame) const override {
    const float* a = reinterpret_cast<const float*>(frame.buffers[a_.buffer]) +
                     a_.offset.evaluate(frame.symbols);
    const int64_t pitch = a_.strides[0].evaluate(frame.symbols);
    const Results results = {.rows = a_.shape[0].evaluate(frame.symbols),
                             .columns = columns_,
                             .depth = depth_,
                             .column_multiple = tile};
    run_blocks(results, body_, frame, [&](const ResultBlock& block, Scratch& scratch) {
      const int64_t rows = block.sums.a.count;
      auto* starts = scratch.take<const float*>(rows);
      for (int64_t row = 0; row < rows; ++row) starts[row] = a + (block.row + row) * pitch;
      const bool is_direct = rows <= most_direct_rows && depth_ % weights_.format.run() == 0;
      float* panel = is_direct ? nullptr : scratch.take<float>(stretch * simd().panel_width);
      for (int64_t column = 0; column < block.sums.columns; column += tile) {
        multiply_tile(block, column, starts, panel, frame);
      }
      if (!block.sums.finish->does_nothing()) simd().finish(block.sums);
    });
  }

  std::vector<int> buffers() const override {
    std::vector<int> own = {a_.buffer, codes_, weights_.scales, weights_.factors};
    if (weights_.zeros) own.push_back(*weights_.zeros);
    return body_.buffers(std::move(own));
  }
  std::string_view tactic() const override {
    return weights_.format.bits == 4 ? "4-bit gemm" : "8-bit gemm";
  }

 private:
  PackedSlice slice_at(int64_t column, int64_t k, const Frame& frame) const {
    const PackedFormat& format = weights_.format;
    const auto at = [&](int64_t unit) {
      return (column / tile * divide_up(format.padded_k(depth_), unit) + k / unit) * tile +
             column % tile;
    };
    const auto floats = [&](int buffer) {
      return reinterpret_cast<const float*>(frame.buffers[buffer]);
    };
    return {.bits = format.bits,
            .block = format.block,
            .length = std::min(stretch, depth_ - k),
            .words = reinterpret_cast<const uint32_t*>(frame.buffers[codes_]) + at(format.run()),
            .scales = floats(weights_.scales) + at(format.block),
            .zeros = weights_.zeros ? floats(*weights_.zeros) + at(format.block) : nullptr,
            .common_zero = static_cast<float>(format.common_zero.value_or(0)),
            .factors = floats(weights_.factors) + column};
  }

  /// Without a panel, directly.
  void multiply_tile(const ResultBlock& block, int64_t first, const float* const* starts,
                     float* panel, const Frame& frame) const {
    const Simd& kernels = simd();
    const int64_t width = panel != nullptr ? kernels.panel_width : tile;
    const int64_t end = std::min(first + tile, block.sums.columns);
    for (int64_t k = 0; k < depth_; k += stretch) {
      for (int64_t column = first; column < end; column += width) {
        const PackedSlice slice = slice_at(block.column + column, k, frame);
        const PanelProduct call = {
            .a = {.starts = starts, .count = block.sums.a.count, .skip = k, .length = slice.length},
            .b = panel,
            .b_pitch = width,
            .c = block.sums.c + column,
            .c_pitch = block.sums.c_pitch,
            .columns = panel != nullptr ? std::min(width, end - column) : tile,
            .accumulate = k > 0};
        if (panel == nullptr) {
          kernels.packed->multiply(slice, call);
        } else {
          kernels.packed->expand(slice, panel);
          kernels.multiply(call);
        }
      }
    }
  }

  Strided a_;
  int64_t columns_;
  int64_t depth_;
  int codes_;
  PackedWeights weights_;  ///< With scales and zeros in f32.
  Epilogue body_;
};

}  // namespace

void add_packed_matmul(StepList& steps, const MatMulTask& task, const Body& body) {
  steps.add(std::make_unique<PackedMatMul>(steps, task, body));
}

}  // namespace quench::cpu
