#pragma once

// The prologue of a persistent GEMM: a warpgroup of its own applies pointwise steps, such as a norm
// and its activation, to each stage of A where TMA has put it. The consumers then take the stage.

#include "gemm_problem.cuh"
#include "prelude.cuh"
#include "tma_pipeline.cuh"

/// `Steps` has the generated code. A thread keeps to 16 bytes of channels, and so to their weights.
template <typename P, typename Steps>
class GemmPrologue {
  static_assert(PrologueProblems<P, Steps>);
  using index_t = typename P::index_t;
  using Element = typename P::Element;
  static constexpr int width = 16 / sizeof(Element);
  static constexpr int chunks = P::row_bytes / 16;
  static constexpr int rows_per_pass = 128 / chunks;
  static constexpr int passes = (P::stage_rows + rows_per_pass - 1) / rows_per_pass;
  static constexpr int batch_size = passes < 4 ? passes : passes % 3 == 0 ? 3 : 4;
  using Chunk = Vector<Element, width>;

 public:
  /// What this thread needs for one stage, beside the stage itself.
  struct Operands {
    index_t row_tile;
    int channel;  ///< Negative past the last one, where the stage must keep its zeros.
    index_t image;
    typename Steps::Constants constants;
    typename Steps::Fetched fetched;
  };

  QUENCH_INLINE explicit GemmPrologue(const P& problem) : problem_(problem), steps_{problem} {}

  /// Starts their loads. It is called a stage ahead.
  QUENCH_INLINE Operands fetch(index_t row_tile, int a_tile) const {
    const int channel = (a_tile * chunks + threadIdx.x % chunks) * width;
    const int loaded = channel < P::input_channels ? channel : 0;
    const index_t image = problem_.first_image(row_tile);
    const auto constants = steps_.constants(loaded);
    return {row_tile, channel == loaded ? channel : -1, image, constants,
            steps_.fetch(image, loaded, constants)};
  }

  /// `stage` is an offset in shared memory.
  QUENCH_INLINE void apply(unsigned stage, Operands operands) const {
    if (operands.channel < 0) return;
    const int first_row = threadIdx.x % 128 / chunks;
    const unsigned plain = shared_address(shared_memory()) + stage + threadIdx.x % 128 * 16;
    const unsigned first = plain ^ (plain >> 3 & (P::row_bytes - 16));
#pragma unroll 1
    for (int pass = 0; pass < passes; pass += batch_size) {
      const auto row = [&](int i) { return first_row + (pass + i) * rows_per_pass; };
      const auto chunk = [&](int i) {
        return shared_pointer<Chunk>(first + (pass + i) * 128 * 16);
      };
      Chunk loaded[batch_size] = {};
#pragma unroll
      for (int i = 0; i < batch_size; ++i) {
        if (row(i) < P::stage_rows) loaded[i] = *chunk(i);
      }
#pragma unroll
      for (int i = 0; i < batch_size; ++i) {
        const index_t image = problem_.image_of(operands.row_tile, row(i));
        if (P::tiles_span_images && image > operands.image) {
          operands.image = image;
          operands.fetched = steps_.fetch(image, operands.channel, operands.constants);
        }
        const Chunk result = transformed(loaded[i], operands);
        if (image >= 0) *chunk(i) = result;  // Padding stays zero.
      }
    }
  }

 private:
  QUENCH_INLINE Chunk transformed(const Chunk& chunk, const Operands& operands) const {
    float elements[width];
#pragma unroll
    for (int i = 0; i < width; ++i) elements[i] = widen(chunk.at[i]);
    float results[width];
    steps_.finish(operands.image, operands.channel, operands.fetched, elements, operands.constants,
                  true, results);
    return pack<Element>(results);
  }

  const P& problem_;
  Steps steps_;
};
