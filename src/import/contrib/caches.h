#pragma once

#include <array>

#include "import/onnx_node.h"

/// The caches of GroupQueryAttention. Keys and values are [batch, heads, time, depth].
namespace quench::importer {

/// One step of each row of the batch.
struct CacheStep {
  Expr length;     ///< That of the longest row, or of the cache if that is longer.
  bool appends;    ///< Not so in a layer that reads another's cache.
  Value totals;    ///< [batch]: the tokens so far, with the new ones.
  Value is_valid;  ///< Whether those are in range, or null.
  Value earlier;   ///< [batch]: the tokens before the first query.
  Value places;    ///< [batch, time]: the position of each query.
};
CacheStep cache_step(const OnnxNode& node, Value queries, Value keys, Value values);

struct Cache {
  Value keys;  ///< What the queries attend to, with `values`.
  Value values;
  Value places;     ///< The position of each key. It broadcasts to [batch, 1, 1, keys].
  Value is_filled;  ///< [batch, 1, 1, keys]
  std::array<Value, 2> present;
};
/// After the step has added these keys and values.
Cache cache_after(const OnnxNode& node, const CacheStep& step, Value keys, Value values);

}  // namespace quench::importer
