#pragma once

// A direct depthwise convolution. A block loads a patch of some channels into shared memory, with
// its halo. A thread then computes `vector_width` channels of a strip of adjacent pixels, whose
// windows overlap.

#include "prelude.cuh"
#include "problem.cuh"
#include "tensor_core.cuh"

template <typename P>
struct TiledDepthwise {
  static_assert(TiledDepthwiseProblem<P>);
  using I = typename P::index_t;
  using Element = typename P::Element;
  static constexpr int vector_width = P::vector_width;
  static constexpr int groups = P::block_channels / vector_width;
  static constexpr int active_threads = groups * P::lines * P::strips;
  static constexpr int taps = P::window_height * P::window_width;
  static constexpr int pixel_bytes = P::block_channels * sizeof(Element);

  static constexpr int span(int pixels, int stride, int window) {
    return (pixels - 1) * stride + window;
  }
  static constexpr int patch_height = span(P::lines, P::stride_down, P::window_height);
  static constexpr int patch_width = span(P::strips * P::strip, P::stride_across, P::window_width);

  const P& problem;
  I image;
  I top;  ///< Of the block's results, as is `left`.
  I left;
  int first_channel;

  QUENCH_INLINE explicit TiledDepthwise(const P& problem) : problem(problem), image(problem.block) {
    first_channel =
        peel_coordinate<I>(image, ceil_div<I>(P::channels, P::block_channels)) * P::block_channels;
    left = peel_coordinate<I>(image, ceil_div<I>(problem.width(), P::strips * P::strip)) *
           P::strips * P::strip;
    top = peel_coordinate<I>(image, ceil_div<I>(problem.height(), P::lines)) * P::lines;
  }

  static QUENCH_INLINE float* weights() {
    return reinterpret_cast<float*>(shared_memory() + P::weights_offset);
  }

  /// As floats, with the channels of each filter tap contiguous.
  QUENCH_INLINE void stage_weights() const {
    const int count = lesser<int>(P::channels - first_channel, P::block_channels) * taps;
#pragma unroll 8
    for (int i = threadIdx.x; i < P::block_channels * taps; i += P::threads) {
      const auto weight = load<1>(problem.weights() + first_channel * taps + i, i < count);
      weights()[i % taps * P::weights_pitch + i / taps] = widen(weight.at[0]);
    }
  }

  QUENCH_INLINE void stage_patch() const {
    constexpr int pieces = pixel_bytes / P::piece_bytes;
    constexpr int piece_channels = P::piece_bytes / sizeof(Element);
    constexpr int pixels_at_once = P::threads / pieces;
    if (threadIdx.x >= pixels_at_once * pieces) return;
    const int channel = first_channel + threadIdx.x % pieces * piece_channels;
    const unsigned start = shared_address(shared_memory()) + threadIdx.x % pieces * P::piece_bytes;
#pragma unroll 4
    for (unsigned i = threadIdx.x / pieces; i < patch_height * patch_width; i += pixels_at_once) {
      const int line = i / patch_width;
      const int pixel = i % patch_width;
      const I y = top * P::stride_down - problem.pad_above() + line;
      const I x = left * P::stride_across - problem.pad_before() + pixel;
      const bool inside = (Unsigned<I>(y) < Unsigned<I>(problem.input_height())) &
                          (Unsigned<I>(x) < Unsigned<I>(problem.input_width())) &
                          (channel < P::channels);
      const Element* from = problem.input(image, y, x) + channel;
      const unsigned to = start + line * P::line_bytes + pixel * pixel_bytes;
      if constexpr (P::piece_bytes < 4) {
        *shared_pointer<Element>(to) = read_global<Element>(from, inside);
      } else {
        cp_async<P::piece_bytes>(to, from, inside);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

  /// Adds one line of the window. `pixels` is where the strip's input starts on that line.
  static QUENCH_INLINE void add_line(const char* pixels, const float* line_weights,
                                     float (&accumulators)[P::strip][vector_width]) {
    constexpr int count = span(P::strip, P::stride_across, P::window_width);
    float inputs[count][vector_width];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const auto stored =
          *reinterpret_cast<const Vector<Element, vector_width>*>(pixels + i * pixel_bytes);
#pragma unroll
      for (int element = 0; element < vector_width; ++element) {
        inputs[i][element] = widen(stored.at[element]);
      }
    }
#pragma unroll
    for (int tap = 0; tap < P::window_width; ++tap) {
      const auto weight = *reinterpret_cast<const Vector<float, vector_width>*>(
          line_weights + tap * P::weights_pitch);
#pragma unroll
      for (int i = 0; i < P::strip * vector_width; ++i) {
        float& accumulator = accumulators[i / vector_width][i % vector_width];
        accumulator = fmaf(inputs[i / vector_width * P::stride_across + tap][i % vector_width],
                           weight.at[i % vector_width], accumulator);
      }
    }
  }

  QUENCH_INLINE void run() const {
    if (image >= problem.images() || problem.height() == 0 || problem.width() == 0) {
      return wait_for_inputs();
    }
    const int in_block = threadIdx.x % groups * vector_width;
    const int line = threadIdx.x / groups % P::lines;
    const int pixel = threadIdx.x / (groups * P::lines) * P::strip;
    const int channel = first_channel + in_block;
    const bool has_work = threadIdx.x < active_threads && channel < P::channels &&
                          top + line < problem.height() && left + pixel < problem.width();

    if constexpr (P::constant_weights) stage_weights();
    const auto constants = problem.constants(has_work ? channel : 0);
    wait_for_inputs();
    if constexpr (!P::constant_weights) stage_weights();
    stage_patch();
    __syncthreads();
    if (!has_work) return;

    const I first_row = (image * problem.height() + top + line) * problem.width() + left + pixel;
    const I count = problem.width() - left - pixel;
    typename P::Fetched fetched[P::strip];
#pragma unroll
    for (int i = 0; i < P::strip; ++i) {
      fetched[i] = problem.fetch(first_row + (i < count ? i : 0), channel, constants);
    }
    float accumulators[P::strip][vector_width] = {};
    const char* pixels = shared_memory() + line * P::stride_down * P::line_bytes +
                         pixel * P::stride_across * pixel_bytes + in_block * sizeof(Element);
#pragma unroll 1
    for (int y = 0; y < P::window_height; ++y) {
      add_line(pixels + y * P::line_bytes,
               weights() + y * P::window_width * P::weights_pitch + in_block, accumulators);
    }
#pragma unroll
    for (int i = 0; i < P::strip; ++i) {
      if (i < count) problem.finish(first_row + i, channel, fetched[i], accumulators[i], constants);
    }
  }
};
