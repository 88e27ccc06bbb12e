#pragma once

// A depthwise convolution in registers. A thread keeps the weights of `vector_width` channels, and
// slides down a strip of adjacent pixels. It loads and converts each input line once, a few lines
// ahead, and adds it to every line of results whose window covers it.

#include "prelude.cuh"
#include "problem.cuh"

template <typename P>
class SlidingDepthwise {
  static_assert(SlidingDepthwiseProblem<P>);
  using I = typename P::index_t;
  using Element = typename P::Element;
  static constexpr int vector_width = P::vector_width;
  static constexpr int taps = P::window_height * P::window_width;
  static constexpr int input_pixels = (P::strip - 1) * P::stride_across + P::window_width;
  /// The lines of results that are under way at once. The loop is unrolled over their input lines,
  /// so that each keeps its registers.
  static constexpr int open_lines = (P::window_height + P::stride_down - 1) / P::stride_down;
  static constexpr int unrolled = open_lines * P::stride_down;
  static_assert(unrolled % P::lines_ahead == 0);
  static constexpr int input_lines = (P::lines - 1) * P::stride_down + P::window_height;

  /// As words, or the compiler would take the halves apart, and so wait for them, at the loop's
  /// end.
  using Words = Vector<unsigned, vector_width * sizeof(Element) / 4>;
  using StoredLine = Words[input_pixels];
  using InputLine = float[input_pixels][vector_width];
  using Accumulators = float[P::strip][vector_width];

 public:
  QUENCH_INLINE explicit SlidingDepthwise(const P& problem)
      : problem_(problem), image_(I(problem.block) * P::threads + threadIdx.x) {
    channel_ = peel_coordinate<I>(image_, P::channels / vector_width) * vector_width;
    left_ = peel_coordinate<I>(image_, ceil_div<I>(problem.width(), P::strip)) * P::strip;
    top_ = peel_coordinate<I>(image_, ceil_div<I>(problem.height(), P::lines)) * P::lines;
  }

  QUENCH_INLINE void run() {
    if (image_ >= problem_.images() || problem_.height() == 0 || problem_.width() == 0) {
      return wait_for_inputs();
    }
    if constexpr (!P::constant_weights) wait_for_inputs();
    load_weights();
    constants_ = problem_.constants(channel_);
    if constexpr (P::constant_weights) wait_for_inputs();

    StoredLine ahead[P::lines_ahead];
#pragma unroll
    for (int i = 0; i < P::lines_ahead; ++i) load_line(i, ahead[i]);
    Accumulators accumulators[open_lines] = {};
#pragma unroll 1
    for (int first = 0;; first += open_lines) {
#pragma unroll
      for (int i = 0; i < unrolled; ++i) {
        const int input_line = first * P::stride_down + i;
        if (input_line >= input_lines) return;
        InputLine inputs;
        widen_line(ahead[i % P::lines_ahead], inputs);
        load_line(input_line + P::lines_ahead, ahead[i % P::lines_ahead]);
        add_to_open_lines(inputs, first, i, accumulators);
      }
    }
  }

 private:
  QUENCH_INLINE void load_weights() {
#pragma unroll
    for (int i = 0; i < taps * vector_width; i += vector_width) {
      const auto stored = load<vector_width>(problem_.weights() + channel_ * taps + i);
#pragma unroll
      for (int j = i; j < i + vector_width; ++j) {
        weights_[j % taps][j / taps] = widen(stored.at[j - i]);
      }
    }
  }

  QUENCH_INLINE void load_line(int line, StoredLine& stored) const {
    const I y = top_ * P::stride_down - problem_.pad_above() + line;
    const I x = left_ * P::stride_across - problem_.pad_before();
    const bool has_line =
        (Unsigned<I>(y) < Unsigned<I>(problem_.input_height())) & (line < input_lines);
    const Element* first = problem_.input(image_, y, x) + channel_;
#pragma unroll
    for (int i = 0; i < input_pixels; ++i) {
      const bool has_pixel = Unsigned<I>(x + i) < Unsigned<I>(problem_.input_width());
      stored[i] = read_global<Words>(first + i * problem_.pixel_pitch(), has_line & has_pixel);
    }
  }

  static QUENCH_INLINE void widen_line(const StoredLine& stored, InputLine& inputs) {
#pragma unroll
    for (int i = 0; i < input_pixels; ++i) {
      const auto pixel = bit_cast<Vector<Element, vector_width>>(stored[i]);
#pragma unroll
      for (int j = 0; j < vector_width; ++j) inputs[i][j] = widen(pixel.at[j]);
    }
  }

  /// `inputs` lie `offset` input lines below the top of the window of the result's line `first`.
  QUENCH_INLINE void add_to_open_lines(const InputLine& inputs, int first, int offset,
                                       Accumulators (&accumulators)[open_lines]) const {
#pragma unroll
    for (int y = P::window_height - 1; y >= 0; --y) {
      if ((offset - y) % P::stride_down != 0) continue;
      const int below = (offset - y) / P::stride_down;
      const int line = first + below;
      const bool exists = unsigned(line) < unsigned(P::lines);
      // A few useless multiplications cost less than the branch round them.
      if (!exists && P::window_height > 3) continue;
      Accumulators& sums = accumulators[(below + open_lines) % open_lines];
      multiply(inputs, y, sums);
      if (y == P::window_height - 1 && exists) finish(line, sums);
    }
  }

  /// By line `y` of the window, the first of which starts the sums anew.
  QUENCH_INLINE void multiply(const InputLine& inputs, int y, Accumulators& sums) const {
#pragma unroll
    for (int x = 0; x < P::window_width; ++x) {
#pragma unroll
      for (int i = 0; i < P::strip * vector_width; ++i) {
        const int element = i % vector_width;
        float& sum = sums[i / vector_width][element];
        sum = fmaf(inputs[i / vector_width * P::stride_across + x][element],
                   weights_[y * P::window_width + x][element], y + x == 0 ? 0 : sum);
      }
    }
  }

  QUENCH_INLINE void finish(int line, const Accumulators& sums) const {
    const I y = lesser<I>(top_ + line, problem_.height() - 1);
    const I first_row = (image_ * problem_.height() + y) * problem_.width() + left_;
    const auto has_pixel = [&](int i) {
      return P::has_whole_strips || left_ + i < problem_.width();
    };
    const auto row = [&](int i) { return first_row + (has_pixel(i) ? i : 0); };
    typename P::Fetched fetched[P::strip];
#pragma unroll
    for (int i = 0; i < P::strip; ++i) fetched[i] = problem_.fetch(row(i), channel_, constants_);
#pragma unroll
    for (int i = 0; i < P::strip; ++i) {
      problem_.finish(row(i), channel_, fetched[i], sums[i], constants_,
                      (y == top_ + line) & has_pixel(i));
    }
  }

  const P& problem_;
  I image_;
  I top_;  ///< Of the thread's results, as are the next two.
  I left_;
  int channel_;
  float weights_[taps][vector_width];
  typename P::Constants constants_;
};
