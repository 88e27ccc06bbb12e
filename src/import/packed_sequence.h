#pragma once

#include <optional>
#include <span>
#include <vector>

#include "import/onnx_node.h"

namespace quench::importer {

/// A sequence whose length, or whose tensors' places, only a run shows: three plain tensors.
struct PackedSequence {
  /// For each axis, the size that all the tensors have, if there is one.
  using Form = std::vector<std::optional<Expr>>;

  Value elements = nullptr;  ///< Those of all the tensors, end to end.
  Value shapes = nullptr;    ///< A row for each tensor, filled up with ones.
  Value starts = nullptr;    ///< Where each tensor's elements begin.
  std::optional<Form> form;  ///< Absent if no tensor can be in it.

  Expr length() const { return shapes->shape[0]; }
};

/// Of a sequence of either kind.
PackedSequence pack(Graph& graph, const Item& sequence);
/// The slices of a tensor's first axis.
PackedSequence pack_layers(Value layers);
Item item_of(PackedSequence sequence);

// Positions must be in range.
Value element_at(ControlFlow& flow, const PackedSequence& sequence, const Expr& position);
PackedSequence with_element(ControlFlow& flow, const PackedSequence& sequence, const Expr& position,
                            Value element);
PackedSequence without_element(ControlFlow& flow, const PackedSequence& sequence,
                               const Expr& position);

// These join the tensors, of which there is at least one: along a new first axis, or another.
Value stacked(ControlFlow& flow, const PackedSequence& sequence);
Value concatenated(ControlFlow& flow, const PackedSequence& sequence, int axis);

// Branches and loops carry only tensors.

/// Packs the sequences among the items.
Items packed(Graph& graph, Items items);
/// None for nothing, one for a tensor, and three for a packed sequence.
std::vector<Value> tensors_of(const Items& items);
/// Items like these, with other tensors in the place of theirs.
Items with_tensors(Items items, std::span<const Value> tensors);
/// Whether a branch or a loop may give either item in one place.
bool are_alike(const Item& a, const Item& b);
/// Makes the forms in `items` hold for `others` too. False if they already did.
bool widen_forms(Items& items, const Items& others);

}  // namespace quench::importer
