#pragma once

// The contract between generated code and the kernel templates. KernelWriter writes a `struct
// Problem` for each kernel, and a template may read only the members that its concept lists.
// GEMM and attention have theirs in gemm_problem.cuh and attention_problem.cuh.

#include "storage.cuh"

/// `typename Constant<P::name>` requires a static constexpr int or bool.
template <int value>
struct Constant;

template <typename A, typename B>
concept SameAs = is_same<A, B>;

/// The result of a method that gives a size or an index.
template <typename T, typename P>
concept IndexOf = is_same<T, typename P::index_t>;

// clang-format off

template <typename P>
concept GeneratedProblem = requires(const P& problem) {
  typename P::index_t;  // int, or long long for large tensors.
  problem.scratch;      // Uninitialised memory that the kernels of a tactic share.
  problem.backwards;    // Whether to take the work in reverse order, for the L2 cache.
  problem.block;        // blockIdx.x, reversed if so.
};

/// An epilogue for `width` adjacent results of type T. It has two halves, so that a kernel can have
/// the loads of many calls in flight before any store.
template <typename P, typename T, int width>
concept HasEpilogue = requires(const P& problem, typename P::index_t row,
                               typename P::index_t column, const T (&results)[width]) {
  problem.finish(row, column, problem.fetch(row, column), results);
};

/// The same for floats, with the loads that are equal in all rows, such as a bias, hoisted into
/// `constants`. That may be called before wait_for_inputs().
template <typename P, int width>
concept HasHoistedEpilogue = requires(const P& problem, typename P::index_t row,
                                      typename P::index_t column, typename P::Constants constants,
                                      typename P::Fetched fetched, const float (&results)[width]) {
  { problem.constants(column) } -> SameAs<typename P::Constants>;
  { problem.fetch(row, column, constants) } -> SameAs<typename P::Fetched>;
  problem.finish(row, column, fetched, results, constants);
};

/// A matrix whose rows are scanned or sorted.
template <typename P, int width>
concept RowsProblem = GeneratedProblem<P> &&
    requires(const P& problem, typename P::index_t i, typename P::Element (&values)[width]) {
  { problem.rows() } -> IndexOf<P>;
  { problem.columns() } -> IndexOf<P>;
  problem.operand(i, i, values);  // One vector at (row, column), with zeros past the last column.
};

template <typename P, int width>
concept ScanProblem = RowsProblem<P, width> && HasEpilogue<P, typename P::Element, width>;

/// The last kernel of a sort also has an epilogue, which takes an element's original position.
template <typename P>
concept SortProblem = RowsProblem<P, 1> && requires(const P& problem) {
  { problem.wanted() } -> IndexOf<P>;  // How many of a row's first results to give.
};

/// The operand is the scores. The last kernel also has `box(row, column, 0, corners)`, and an
/// epilogue that takes a kept column, or -1.
template <typename P>
concept NmsProblem = RowsProblem<P, 4> && requires(const P& problem) {
  { problem.classes() } -> IndexOf<P>;  // A column's class is its remainder.
  { problem.wanted() } -> IndexOf<P>;
  P::limit;                             // These four are those of op::Nms.
  P::threshold;
  P::box_margin;
  P::intersection_margin;
  typename Constant<P::parts>;          // The blocks that make a row's shortlist; 0 for none.
  typename Constant<P::kept_offset>;    // Of the kept boxes in shared memory; 0 if in scratch.
};

/// Input and result are channels-last. The epilogue's rows are pixels, and its columns channels.
template <typename P>
concept DepthwiseProblem = GeneratedProblem<P> && HasHoistedEpilogue<P, P::vector_width> &&
    requires(const P& problem, typename P::index_t i) {
  // The convolution.
  typename Constant<P::channels>;
  typename Constant<P::window_height>;
  typename Constant<P::window_width>;
  typename Constant<P::stride_down>;
  typename Constant<P::stride_across>;
  typename Constant<P::constant_weights>;  // If so, they are loaded before wait_for_inputs().
  { problem.images() } -> IndexOf<P>;
  { problem.height() } -> IndexOf<P>;      // Of the result, as is the width.
  { problem.width() } -> IndexOf<P>;
  { problem.input_height() } -> IndexOf<P>;
  { problem.input_width() } -> IndexOf<P>;
  { problem.pad_above() } -> IndexOf<P>;
  { problem.pad_before() } -> IndexOf<P>;
  { problem.weights() } -> SameAs<const typename P::Element*>;       // [channels, taps]
  { problem.input(i, i, i) } -> SameAs<const typename P::Element*>;  // The pixel (image, y, x).

  typename Constant<P::threads>;
  typename Constant<P::strip>;         // The adjacent pixels of one thread.
  typename Constant<P::vector_width>;  // The adjacent channels of one thread.
};

template <typename P>
concept SlidingDepthwiseProblem = DepthwiseProblem<P> && requires(const P& problem) {
  typename Constant<P::lines>;              // Of one thread's results.
  typename Constant<P::lines_ahead>;        // The input lines that it has in flight.
  typename Constant<P::has_whole_strips>;
  { problem.pixel_pitch() } -> IndexOf<P>;  // Of the input.
};

template <typename P>
concept TiledDepthwiseProblem = DepthwiseProblem<P> && requires {
  // A block computes `lines` x (`strips` x `strip`) pixels of `block_channels` channels.
  typename Constant<P::lines>;
  typename Constant<P::strips>;
  typename Constant<P::block_channels>;

  // Shared memory holds the input patch, and then the weights as floats.
  typename Constant<P::piece_bytes>;     // Of one aligned copy from the input.
  typename Constant<P::line_bytes>;      // Between lines of the patch.
  typename Constant<P::weights_offset>;  // In bytes.
  typename Constant<P::weights_pitch>;   // In floats, between filter taps.
};

// clang-format on
