#pragma once

#include <functional>
#include <map>
#include <vector>

#include "cuda/codegen/index_lowering.h"

namespace quench::cuda {

/// The value of a loop variable at one of a thread's elements.
struct Coordinate {
  Expr value;    ///< Over the variables of an IndexLowering.
  Guard exists;  ///< Fails past the end of the axis.
  /// Read from a tensor, not a loop variable: only the accesses that use it depend on `exists`.
  bool is_loaded = false;
};
/// One element: a coordinate for each variable of the code.
using ElementIndex = std::vector<Coordinate>;

/// `value`, which exists below `extent`.
Coordinate bounded(const Expr& value, const Expr& extent);

/// Unrolls and vectorises scalar code over all of a thread's elements. Their coordinates differ by
/// constants, which the simplifier carries out to the offsets; accesses whose offsets then differ
/// only in that constant, and which share a guard, become one vector access.
class VectorLowering {
 public:
  using Id = ScalarGraph::Id;
  /// Gives the node of a `reduce` or `result` instruction at an element.
  using Provider = std::function<Id(int instruction, int element)>;

  struct Expansion {
    std::vector<ElementIndex> elements;   ///< With the bound variables added.
    std::vector<std::vector<Id>> values;  ///< By instruction, then by element.

    Expansion subset(const std::vector<int>& chosen) const;
  };

  /// With `pin_constants` their loads stay where they are written, which may be before
  /// wait_for_inputs().
  explicit VectorLowering(KernelWriter& writer, bool pin_constants = false);
  VectorLowering(const VectorLowering&) = delete;
  VectorLowering& operator=(const VectorLowering&) = delete;

  ScalarGraph& graph() { return graph_; }
  IndexLowering& indices() { return indices_; }

  /// Later accesses happen only if this bool holds.
  void enable_if(Id condition) { enabled_ = condition; }

  Expansion expand(const Function& function, std::vector<ElementIndex> elements,
                   const Provider& provider = {});
  Expansion expand(const Body& body, std::vector<ElementIndex> elements, const Provider& provider);
  /// The statements that make the store at every element.
  std::vector<Id> write(const Body& body, const Store& store, const Expansion& expansion);
  /// Statements that bring what a load would read into the cache.
  std::vector<Id> prefetch(const Access& access, const std::vector<ElementIndex>& elements);

  Id exists(const ElementIndex& element);
  /// `value` where the condition holds, else `otherwise`.
  Id masked(Id condition, Id value, Scalar otherwise, DType dtype);
  Id combine(ReduceOp op, DType dtype, Id a, Id b);

 private:
  /// The namespaces exact, scalar and coarse of kernels/scalar.cuh.
  enum class Accuracy : std::uint8_t { exact, usual, coarse };

  /// Accesses that differ only in a constant.
  struct Run {
    int buffer = 0;
    Expr base;
    Id inside = 0;
    std::multimap<int64_t, int> elements;  ///< By that constant.
  };

  Expansion expand(const std::vector<Instruction>& code, std::vector<ElementIndex> elements,
                   const Provider& provider, const std::vector<bool>& coarse);
  std::vector<Run> runs_of(const Access& access, const std::vector<ElementIndex>& elements,
                           bool is_store);
  std::vector<Id> read(const Instruction& instruction, const std::vector<ElementIndex>& elements);
  Id element_of(Id vector, int64_t position, DType stored, DType wanted);
  Id address(const Run& run, int64_t first);
  Id load(const Run& run, int64_t first, int width);
  Id apply(ScalarOp op, DType from, DType to, const std::vector<Id>& operands,
           Accuracy accuracy = Accuracy::usual);
  Id convert(Id value, DType from, DType to);
  Coordinate bind(const Instruction& instruction, Id position, DType dtype);

  KernelWriter& writer_;
  bool pin_constants_;
  ScalarGraph graph_;
  IndexLowering indices_;
  Id enabled_;
};

}  // namespace quench::cuda
