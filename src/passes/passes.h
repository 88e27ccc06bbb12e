#pragma once

#include "passes/pipeline.h"

/// Each pass is right on any graph. The order in pipeline.cpp is what lets each find its work.
namespace quench::passes {

/// Finds softmax(f(q k)) v, where f scales, adds and masks in any spelling.
void recognise_attention(Graph& graph, const PassOptions& options);

/// Makes a product of quantized values that of their codes, times their scales. See codes.h.
void multiply_codes(Graph& graph, const PassOptions& options);

/// Runs a large convolution before the upsampling that feeds it, or one with very few filters by
/// the columns of its window.
void recut_windows(Graph& graph, const PassOptions& options);

/// Gives each product its cheapest form: padding goes into convolutions, taps that see only padding
/// go, narrow groups are joined, pointwise and patch convolutions become matrix products, and
/// degenerate products become reductions.
void normalise_products(Graph& graph, const PassOptions& options);

/// Makes each operation run in the order in which its main operand lies in memory. The transposes
/// around convolutions then cancel, and all between them is channels-last.
void choose_layouts(Graph& graph, const PassOptions& options);

/// Gathers per-channel constants, and moves scales into weights.
void simplify(Graph& graph, const PassOptions& options);

/// Makes one product of several that share their input.
void merge_siblings(Graph& graph, const PassOptions& options);

/// Makes one product of two whose results are added, such as a residual block's and its shortcut's.
void merge_summands(Graph& graph, const PassOptions& options);

/// Moves a layer or RMS norm past the products that are its only users, if the target wants that.
/// Its gain, shift and centring go into the weights, and one scale for each row is left.
void defer_norms(Graph& graph, const PassOptions& options);

/// Rounds the channel counts of products up to what the target wants. The pointwise work after a
/// product stays padded, so that a chain of them pads once.
void pad_channels(Graph& graph, const PassOptions& options);

/// Spreads long reductions and scans with few rows over the whole device, in two stages.
void split_reductions(Graph& graph, const PassOptions& options);

/// Computes what depends on no input and no symbol, laid out as its users read it.
void fold_constants(Graph& graph, const PassOptions& options);

/// Turns stored causal and banded masks into formulas, from which attention knows what to skip.
void recognise_bands(Graph& graph, const PassOptions& options);

/// Turns unusual depthwise convolutions (see depthwise.h) into reductions, if the target wants
/// that. Otherwise one with a few filters for each channel repeats its input, and has one.
void expand_depthwise(Graph& graph, const PassOptions& options);

/// Computes a dear function of the distance between two positions once for each distance.
void tabulate_distances(Graph& graph, const PassOptions& options);

}  // namespace quench::passes
