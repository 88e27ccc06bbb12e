#pragma once

#include "passes/pipeline.h"

/// Each pass is right on any graph. The order in pipeline.cpp is what lets each find its work.
/// Each comment ends with why the pass keeps the rules of docs/numerics.md.
namespace quench::passes {

/// Finds softmax(f(q k)) v, where f scales, adds and masks in any spelling.
/// The primitive keeps a mask a select, and a factor far from 1 stays with its operand.
void recognise_attention(Graph& graph, const PassOptions& options);

/// Makes a product of quantized values that of their codes, times their scales. See codes.h.
/// The sums become exact integers, or those of FP8 numbers, and the scales stay in float32.
void multiply_codes(Graph& graph, const PassOptions& options);

/// Runs a large convolution before the upsampling that feeds it, or one with very few filters by
/// the columns of its window. Weights are added, and partial sums stored, in float32.
void recut_windows(Graph& graph, const PassOptions& options);

/// Gives each product its cheapest form: padding goes into convolutions, taps that see only padding
/// go, pointwise and patch convolutions become matrix products, and
/// degenerate products become reductions. Each sum keeps its terms; zero weights appear only beside
/// a window, and never between groups.
void normalise_products(Graph& graph, const PassOptions& options);

/// Makes each operation run in the order in which its main operand lies in memory. The transposes
/// around convolutions then cancel, and all between them is channels-last. No arithmetic changes.
void choose_layouts(Graph& graph, const PassOptions& options);

/// Gathers per-channel constants, and moves scales into weights.
/// Not ahead of a decision, nor where a constant could overflow or absorb another.
void simplify(Graph& graph, const PassOptions& options);

/// Runs a product of enlarged pixels on the originals, also where they are one part of a concat.
/// Each sum keeps its terms, but they are regrouped, so not ahead of a decision.
void multiply_before_resampling(Graph& graph, const PassOptions& options);

/// Makes one product of two that follow each other with no activation, where that is less work.
/// The new weights are rounded once, as the value between the two was. Not ahead of a decision.
void merge_linear_layers(Graph& graph, const PassOptions& options);

/// Makes one product of several that share their input. Each column is computed as before.
void merge_siblings(Graph& graph, const PassOptions& options);

/// Makes one product of two whose results are added, such as a residual block's and its shortcut's.
/// The terms are still summed in float32. The biases are regrouped, so not ahead of a decision.
void merge_summands(Graph& graph, const PassOptions& options);

/// Moves a layer or RMS norm past the products that are its only users, if the target wants that.
/// Its gain, shift and centring go into the weights, and one scale for each row is left.
/// Not ahead of a decision, and only where the product reads the digits that the norm would have.
void defer_norms(Graph& graph, const PassOptions& options);

/// Keeps weights of 4 or 8 bits with a scale for each block packed. See packed_weights.h.
/// Each weight is the same product of the same numbers. Powers of two keep it in half's range.
void pack_weights(Graph& graph, const PassOptions& options);

/// Rounds the channel counts of products up to what the target wants. The pointwise work and the
/// sums after a product stay padded, so that a chain of them pads once. Padding that may hold a NaN
/// which the true channels lack is cleared before the next product.
void pad_channels(Graph& graph, const PassOptions& options);

/// Makes one product of the two sides of a gated layer, f(x a) g(x b), if the target wants that.
/// Their columns alternate, so that the epilogue has both. Each column is computed as before.
void pair_gates(Graph& graph, const PassOptions& options);

/// Puts the two columns that a rotary embedding mixes side by side in the product before it, if the
/// target wants that. The same operations run on the same numbers, and other columns are selected.
/// Any other rotation reads its swapped halves through one view.
void pair_rotations(Graph& graph, const PassOptions& options);

/// Spreads long reductions and scans with few rows over the whole device, in two stages.
/// Partial results keep all their digits, and a variance is merged without cancellation.
void split_reductions(Graph& graph, const PassOptions& options);

/// Computes what depends on no input and no symbol, laid out as its users read it.
/// It is computed as written, in the model's own types.
void fold_constants(Graph& graph, const PassOptions& options);

/// Scales filters that FP16 would round coarsely up, and their results back down.
/// Powers of two change no digit.
void rescale_small_weights(Graph& graph, const PassOptions& options);

/// Turns stored causal and banded masks into formulas, from which attention knows what to skip.
/// The formula gives the same bits.
void recognise_bands(Graph& graph, const PassOptions& options);

/// Turns unusual depthwise convolutions (see depthwise.h) into reductions, if the target wants
/// that. Otherwise one with a few filters for each channel repeats its input, and has one.
/// Each sum keeps its terms.
void expand_depthwise(Graph& graph, const PassOptions& options);

/// Computes a dear function of the distance between two positions once for each distance.
/// The same operations run on the same numbers.
void tabulate_distances(Graph& graph, const PassOptions& options);

/// For a GPU's attention: reads a cache's old tokens apart from the new ones, and rounds the
/// caller's long float32 operands beforehand, to the half type that the product would round them
/// to.
void prepare_attention_operands(Graph& graph, const PassOptions& options);

}  // namespace quench::passes
