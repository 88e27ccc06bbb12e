#pragma once

#include <optional>

#include "cuda/codegen/attention/attention.h"
#include "cuda/libraries/library.h"

/// An attention of fixed sizes, in the terms that libraries take.
namespace quench::cuda {

/// Its scale and mask, if a library would keep the numerical rules: the scale is one positive
/// number, and the bias is nothing or a causal mask. A library adds any other bias to the scores,
/// and so lets a NaN through from a masked key.
std::optional<LibraryAttention> match_attention(const Attention& attention);

/// How the batches divide: `group` heads of q may share each of the `kv_heads`.
struct Heads {
  int64_t batch = 1;
  int64_t kv_heads = 1;
  int64_t group = 1;

  /// Of an operand or the result with a head for each query head.
  Dims dims(const Expr& tokens, int64_t columns) const {
    return {batch, kv_heads * group, tokens.constant(), columns};
  }
};

/// The division in which the most of q, k, v and the result are views.
Heads heads_of(const Attention& attention);

/// Of q, k or v, if that lies in the arena as a library can read it.
std::optional<View> view_of_operand(const Attention& attention, const Function& operand,
                                    const Heads& heads);

/// Whether a library can read or write the view, as an attention's operand or result.
bool suits_attention(const View& view, const Attention& attention);

}  // namespace quench::cuda
