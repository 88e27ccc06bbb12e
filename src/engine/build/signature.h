#pragma once

#include <quench/quench.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/host_program.h"
#include "onnx/model.h"
#include "passes/in_place.h"
#include "schedule/schedule.h"

namespace quench {

/// Why some input shapes do not suit a signature. Cheap to make, as trying the next variant is an
/// everyday event.
struct Misfit {
  const Requirement* requirement = nullptr;  ///< If null, the axis below has the wrong size.
  size_t input = 0;
  size_t axis = 0;
};

/// The shapes that a model accepts and gives, in terms of its symbols, and how a run sets those.
struct Signature {
  std::vector<PortInfo> inputs;
  std::vector<PortInfo> outputs;
  std::vector<Requirement> requirements;  ///< Those that the inputs' shapes decide.
  host::HostProgram host_program;
  std::vector<InPlaceOutput> in_place;

  static Signature of(const Graph& graph, const host::Pieces& pieces);

  std::vector<int64_t> hints() const;
  /// Sets the symbols that stand alone on an axis of that input. The rank must be right.
  void read_symbols(size_t input, const Dims& shape, std::span<int64_t> values) const;
  /// Sets `values` to the symbols that `shapes` imply, and checks them.
  std::optional<Misfit> bind(const std::vector<Dims>& shapes, std::vector<int64_t>& values) const;
  /// Gives each cache that grows in place a capacity: its length or, to leave room, somewhat more.
  void set_capacities(std::span<int64_t> values, bool leaves_room) const;
  /// Whether a capacity is among its symbols. Only a run sets those for good.
  bool depends_on_capacity(const Expr& expr) const;
  /// For a misfit that `bind` has just returned.
  std::string explain(const Misfit& misfit, const std::vector<Dims>& shapes,
                      std::span<const int64_t> values) const;
};

/// The inputs and outputs, as users see them.
struct Ports {
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
};

/// An axis is fixed if all the signatures give it the same size. Names come from the model.
Ports describe_ports(const onnx::Model& model, std::span<const Signature* const> signatures);

/// Throws Error unless the input can take what the output gives.
void check_state(const TensorInfo& output, const TensorInfo& input);

/// Throws Error if the rank or a fixed size is wrong.
void check_shape(const TensorInfo& input, const Dims& shape);

}  // namespace quench
