#pragma once

// What the GEMM templates read of a generated Problem. codegen/gemm/writer.cpp writes it.
//
// For each batch, a GEMM multiplies A[rows, K] by B[columns, K]. In a convolution the rows are
// output pixels, and K runs over the filter window and the channels. A *K step* is the part of K
// that one pipeline stage holds.

#include "hopper.cuh"
#include "problem.cuh"

/// One term of an element's address: that of its row, or that of its K. Their sum gives the offset,
/// and the coordinates that must be below the operand's limits, or else the element is padding.
template <typename Index, int axes>
struct OperandCoord {
  Index offset;
  Index at[axes + 1];
};

/// Where the warps of gemm_warp.cuh find A.
enum class RowSource {
  streamed,
  resident,
  chained,  ///< The first GEMM of a chain has left all its tiles at `chained_offset`.
};

// clang-format off

/// Row statistics, for a layer norm or RMS norm that has been folded into the epilogue.
template <typename P>
concept HasRowMoments = requires {
  typename Constant<P::moments>;          // 2 if a row's sum and sum of squares follow its results.
  typename Constant<P::centres_moments>;  // Whether the squares are of deviations from the mean.
  typename Constant<P::loaded_slots>;     // Of the RowSums that they come from, or 0.
  typename Constant<P::stored_slots>;     // Of the RowSums that finish() returns a part of, or 0.
} && (P::moments == 0 || requires(const P& problem, float* pair) { problem.derive_statistics(pair); })
  && (P::loaded_slots == 0 || requires(const P& problem) { problem.loaded_sums(); })
  && (P::stored_slots == 0 || requires(const P& problem) { problem.stored_sums(); })
  && (!P::centres_moments || requires(const P& problem, typename P::index_t i, float (&values)[8]) {
  problem.row_elements(i, i, values);     // Of A at (row, k), from global memory.
});

template <typename P>
concept GemmProblem = GeneratedProblem<P> && HasRowMoments<P> &&
    HasHoistedEpilogue<P, P::vector_width + P::moments> &&
    requires(const P& problem, typename P::index_t i) {
  typename P::Type;                        // Of the MMA: float, tf32, f16, bf16, e4m3 or a byte.
  typename P::Element;                     // Of the operands in memory.
  typename Constant<P::A::constant>;       // Whether it may be loaded before wait_for_inputs().
  typename Constant<P::B::constant>;
  { problem.batches() } -> IndexOf<P>;
  { problem.rows() } -> IndexOf<P>;
  { problem.columns() } -> IndexOf<P>;
  { problem.k_size() } -> IndexOf<P>;

  typename Constant<P::tile_rows>;
  typename Constant<P::tile_columns>;
  { problem.row_tiles() } -> IndexOf<P>;   // In one batch.
  typename Constant<P::rows_first>;        // Whether consecutive blocks go down the rows.
  typename Constant<P::band_tiles>;        // How far they go that way, if not to the end; or 0.
  typename Constant<P::threads>;           // In a block.
  typename Constant<P::consumer_threads>;  // Those that multiply one tile.
  typename Constant<P::stages>;            // Of the pipeline.
  typename Constant<P::refills>;           // Whether a block may have more K steps than stages.
  typename Constant<P::split_k>;           // The blocks of a cluster, which divide K.

  typename Constant<P::vector_width>;             // The columns of one call of the epilogue.
  { problem.result_row(i, i, i) } -> IndexOf<P>;  // Of (batch, row tile, row in it), or -1.
  { problem.result_column(i, i) } -> IndexOf<P>;  // Of (batch, column).
};

/// For an epilogue that reads the accumulators from shared memory.
template <typename P>
concept HasStagedEpilogue = requires {
  typename Constant<P::accumulator_pitch>;  // In floats, between rows.
  typename Constant<P::received_offset>;    // In bytes, of the slices from the other splits of K.
  typename Constant<P::barrier_offset>;     // In bytes, of the mbarriers.
  typename Constant<P::fetch_depth>;        // The most rows that a thread fetches for at once.
  typename Constant<P::goes_down_columns>;  // Whether adjacent threads take adjacent rows.
  typename Constant<P::holds_constants>;    // Whether constants() is called before the main loop.
  typename Constant<P::fetches_early>;      // Whether the first fetch() is too.
};

/// An operand, P::A or P::B, that threads load by address. The rows of B are the GEMM's columns.
template <typename P, typename Operand>
concept AddressedOperand = requires(const P& problem, Operand operand, typename P::index_t i) {
  typename Constant<Operand::piece_bytes>;    // Contiguous along K and aligned; at most 16.
  typename Constant<Operand::rows_adjacent>;  // Whether the rows are contiguous instead.
  typename Constant<Operand::row_pitch>;      // In elements, if it is fixed; or else 0.
  typename Constant<Operand::reused>;         // Whether its loads should stay in the L1 cache.
  typename Constant<Operand::axes>;           // Those on which it has padding.
  { problem.data(operand) } -> SameAs<const typename P::Element*>;
  // Of (batch, row), and of k.
  { problem.row_coord(operand, i, i) } -> SameAs<OperandCoord<typename P::index_t, Operand::axes>>;
  { problem.k_coord(operand, i) } -> SameAs<OperandCoord<typename P::index_t, Operand::axes>>;
  { problem.limits(operand) } -> SameAs<OperandCoord<typename P::index_t, Operand::axes>>;
};

/// An operand that TMA loads.
template <typename P, typename Operand>
concept TmaOperand = requires(const P& problem, Operand operand, typename P::index_t i) {
  typename Constant<Operand::box_bytes>;    // What one load brings.
  typename Constant<Operand::stage_bytes>;  // Between its stages in shared memory.
  // The TmaBox of (batch, A's row tile or B's first column, K step).
  tma_prefetch(problem.box(operand, i, i, i));
};

template <typename P>
concept WarpMmaProblem = requires {
  typename Constant<P::warp_rows>;        // A warp's part of the tile.
  typename Constant<P::warp_columns>;
  typename Constant<P::teams>;            // With several, their sums meet at `received_offset`.
  typename Constant<P::rounds_operands>;  // To TF32, where TMA has not.
};

/// A *slab* is the 64 rows of one wgmma's left operand.
template <typename P>
concept WarpgroupMmaProblem = requires(
    MatrixDescriptor operand, int slab,
    AccumulatorOf<typename P::Type> (&d)[(P::swapped ? P::tile_rows : P::tile_columns) / 2]) {
  typename Constant<P::swapped>;                // Whether B is the left operand.
  typename Constant<P::row_bytes>;              // Of one K step, and of the swizzle: 32, 64 or 128.
  typename Constant<P::a_group_bytes>;          // Between groups of 8 rows, in a stage of A.
  typename Constant<P::promotion_steps>;        // The most that FP8 sums stay in wgmma, or 0.
  { P::slab_offset(slab) } -> SameAs<int>;      // In bytes, in a stage of A.
  P::multiply(d, operand, operand);             // One wgmma, over 32 bytes of K.
};

/// What both TMA kernels need.
template <typename P>
concept TmaProblem = GemmProblem<P> &&
    TmaOperand<P, typename P::A> && TmaOperand<P, typename P::B> && requires(int position) {
  typename Constant<P::k_steps>;         // Of a whole tile.
  typename Constant<P::whole_k_steps>;   // The first ones, whose channels fill `row_bytes`.
  typename Constant<P::last_bytes>;      // What the others fill.
  typename Constant<P::a_reuse>;         // The K steps that one tile of A serves: 1, or the window.
  typename Constant<P::a_stages>;        // `stages` are those of B, and follow them in memory.
  typename Constant<P::barrier_offset>;  // In bytes, of the mbarriers.
  typename Constant<P::unroll>;          // Of the innermost loop over K steps.
  { P::window_offset(position) } -> SameAs<int>;  // In bytes, in a patch of A with its halo.
};

// The entry points.

/// A stage is 16 bytes of K in each thread's registers.
template <typename P>
concept GemvProblem = GemmProblem<P> &&
    AddressedOperand<P, typename P::A> && AddressedOperand<P, typename P::B>;

/// Its MMA policy may need more.
template <typename P>
concept MultistageGemmProblem = GemmProblem<P> && HasStagedEpilogue<P> &&
    AddressedOperand<P, typename P::A> && AddressedOperand<P, typename P::B> && requires {
  typename Constant<P::through_registers>;  // Whether loads wait there, for want of cp.async.
};

/// Offsets in shared memory are in bytes. A *chunk* is 16 bytes of K.
template <typename P>
concept ResidentPatchProblem = requires(const P& problem, typename P::index_t i, bool inside) {
  typename Constant<P::patch_pixels>;
  typename Constant<P::pixel_chunks>;
  typename Constant<P::pixel_pitch>;
  typename Constant<P::k_chunks>;
  typename Constant<P::zeros_offset>;        // Of a chunk that is read past the end of K.
  problem.patch_pixel(i, i, i, inside);      // The address of (batch, row tile, pixel).
  { P::offset_of_row(0) } -> SameAs<int>;    // Of a row of the tile,
  { P::offset_of_chunk(0) } -> SameAs<int>;  // to which that of a chunk is added.
};

template <typename P>
concept WarpGemmProblem = GemmProblem<P> && HasStagedEpilogue<P> &&
    AddressedOperand<P, typename P::B> &&
    (P::row_source != RowSource::streamed || AddressedOperand<P, typename P::A>) &&
    (P::row_source != RowSource::resident || ResidentPatchProblem<P>) &&
    (P::row_source != RowSource::chained || requires { typename Constant<P::chained_offset>; }) &&
    requires {
  typename Constant<P::b_offset>;           // Of the stages of B in shared memory, in bytes.
  typename Constant<P::scratch_splits>;     // See gemm_split.cuh. The grid's second axis.
  typename Constant<P::through_registers>;  // Whether loads wait there, for want of cp.async.
};

template <typename P>
concept TmaGemmProblem = TmaProblem<P> && HasStagedEpilogue<P> && requires {
  typename Constant<P::block_k_steps>;       // The most that one split of K has.
  typename Constant<P::prefetches_weights>;  // Whether to prefetch all of B into the L2 cache.
};

/// It has one batch, and a constant B. A *run* is the four vectors of columns that four adjacent
/// threads finish together.
template <typename P>
concept PersistentGemmProblem = TmaProblem<P> && requires {
  typename Constant<P::columns()>;
  typename Constant<P::A::multicast>;          // Whether a cluster of two blocks shares it.
  typename Constant<P::B::multicast>;
  typename Constant<P::consumer_groups>;       // 2 for ping-pong.
  typename Constant<P::stationary_weights>;    // Whether B is loaded once, a stage for each K step.
  typename Constant<P::consumer_registers>;    // For setmaxnreg, which 0 turns off.
  typename Constant<P::producer_registers>;
  typename Constant<P::fetch_depth>;           // How many runs ahead fetch() is called.
  typename Constant<P::constants_depth>;       // The same for constants().
  typename Constant<P::fetch_uses_constants>;  // If so, constants() keeps pace with fetch().
  typename Constant<P::column_slots>;          // Of the ColumnSums of what finish() returns, or 0.
  P::image_rows;                               // The rows that are summed together.
} && (P::column_slots == 0 || requires(const P& problem) { problem.column_sums(); });

/// `Steps` has an epilogue over images and channels, whose finish() forwards its values. A row of a
/// stage is one pixel of the input.
template <typename P, typename Steps>
concept PrologueProblems = (Steps::forwarded_width * sizeof(typename P::Element) == 16) &&
    requires(const P& problem, typename P::index_t row_tile, int row) {
  typename Constant<P::prologue_registers>;  // For setmaxnreg.
  typename Constant<P::input_channels>;
  typename Constant<P::stage_rows>;
  typename Constant<P::tiles_span_images>;
  { problem.image_of(row_tile, row) } -> IndexOf<P>;  // -1 for padding, and past the stage's end.
  { problem.first_image(row_tile) } -> IndexOf<P>;    // It exists, and no row has an earlier one.
};

/// Each has the members of a PersistentGemmProblem, and columns that its tiles divide. But the
/// second has no A, and the first's finish() also gives what the second reads.
template <typename First, typename Second>
concept ChainedGemmProblems = TmaOperand<First, typename First::A> &&
    TmaOperand<First, typename First::B> && TmaOperand<Second, typename Second::B> &&
    HasHoistedEpilogue<Second, Second::vector_width + Second::moments> &&
    First::tile_rows == Second::tile_rows && Second::row_bytes == 128 && requires {
  typename Constant<First::forwarded_width>;      // `vector_width`, or half of it after a gate.
  typename Constant<First::weights_stage_bytes>;  // Of the ring that streams both kinds of weights.
};

// clang-format on
