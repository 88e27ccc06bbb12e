#include "engine/build/signature.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "base/error.h"
#include "engine/settings/names.h"
#include "ir/symbols.h"

namespace quench {
namespace {

const Atom* as_symbol(const Expr& size) {
  const Atom* atom = size.as_atom();
  return atom != nullptr && atom->kind == Atom::Kind::symbol ? atom : nullptr;
}

std::vector<PortInfo> port_infos(const std::vector<Port>& ports) {
  std::vector<PortInfo> infos;
  for (const Port& port : ports) infos.push_back({port.name, port.value->dtype, port.value->shape});
  return infos;
}

/// Gives equal sizes the same name: the first that the model has for one of them.
class AxisNames {
 public:
  std::string name_for(const Expr& size, const onnx::ValueInfo& declared, size_t axis) {
    const auto known = names_.find(size);
    if (!size.is_constant() && known != names_.end()) return known->second;
    std::string name;
    if (declared.shape && axis < declared.shape->size()) name = (*declared.shape)[axis].name;
    if (name.empty()) name = fmt::format("{}_{}", declared.name, axis);
    names_.emplace(size, name);
    return name;
  }

 private:
  struct Hash {
    size_t operator()(const Expr& size) const { return size.hash(); }
  };
  std::unordered_map<Expr, std::string, Hash> names_;
};

std::vector<TensorInfo> describe(std::vector<PortInfo> Signature::*side,
                                 const std::vector<onnx::ValueInfo>& declared,
                                 std::span<const Signature* const> signatures, AxisNames& names) {
  std::vector<TensorInfo> infos;
  for (const PortInfo& port : signatures.front()->*side) {
    const size_t position = infos.size();
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, port.dtype});
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      const Expr& size = port.shape[axis];
      const bool fixed = size.is_constant() && std::ranges::all_of(signatures, [&](auto* other) {
                           const Shape& shape = (other->*side)[position].shape;
                           return axis < shape.size() && shape[axis] == size;
                         });
      info.shape.push_back(fixed ? size.constant() : -1);
      info.axis_names.push_back(fixed ? "" : names.name_for(size, declared.at(position), axis));
    }
  }
  return infos;
}

}  // namespace

Signature Signature::of(const Graph& graph, const host::Pieces& pieces) {
  return {port_infos(graph.inputs), port_infos(graph.outputs), pieces.requirements,
          pieces.host_program};
}

std::vector<int64_t> Signature::hints() const {
  std::vector<int64_t> values;
  for (const Expr& symbol : host_program.symbols) values.push_back(symbol.hint());
  return values;
}

void Signature::read_symbols(size_t input, const Dims& shape, std::span<int64_t> values) const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (const Atom* symbol = as_symbol(inputs[input].shape[axis])) values[symbol->id] = shape[axis];
  }
}

std::optional<Misfit> Signature::bind(const std::vector<Dims>& shapes,
                                      std::vector<int64_t>& values) const {
  values.resize(host_program.symbols.size());
  for (size_t id = 0; id < values.size(); ++id) values[id] = host_program.symbols[id].hint();
  // Backwards, so that the first input to have a symbol sets it and a later one gets the blame.
  for (size_t input = inputs.size(); input-- > 0;) {
    if (shapes[input].size() != inputs[input].shape.size()) return Misfit{nullptr, input};
    read_symbols(input, shapes[input], values);
  }
  for (size_t input = 0; input < inputs.size(); ++input) {
    for (size_t axis = 0; axis < shapes[input].size(); ++axis) {
      const Expr& expected = inputs[input].shape[axis];
      const int64_t size = shapes[input][axis];
      const Range range = expected.range();
      if (size < range.min || size > range.max || expected.evaluate(values) != size) {
        return Misfit{nullptr, input, axis};
      }
    }
  }
  for (const Requirement& requirement : requirements) {
    if (!requirement.holds(values)) return Misfit{&requirement};
  }
  set_capacities(values, false);
  return std::nullopt;
}

void Signature::set_capacities(std::span<int64_t> values, bool leaves_room) const {
  constexpr int64_t least_step = 256;
  for (const InPlaceOutput& cache : in_place) {
    if (!cache.axis) continue;
    const int64_t length = std::max<int64_t>(cache.length.evaluate(values), 0);
    // In steps that grow with it, all the moves together copy about three times the cache.
    const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)));
    const int64_t step = leaves_room ? std::max(power / 2, least_step) : 1;
    values[cache.capacity] =
        std::max(length, std::min((length + step - 1) / step * step, largest_size));
  }
}

bool Signature::depends_on_capacity(const Expr& expr) const {
  const int newest = ir::newest_symbol(expr);  // Capacities are the last to be added.
  return std::ranges::any_of(
      in_place, [&](const InPlaceOutput& cache) { return cache.axis && cache.capacity == newest; });
}

std::string Signature::explain(const Misfit& misfit, const std::vector<Dims>& shapes,
                               std::span<const int64_t> values) const {
  if (const Requirement* broken = misfit.requirement)
    return place_of(broken->origin) + broken->what;
  const PortInfo& input = inputs[misfit.input];
  if (shapes[misfit.input].size() != input.shape.size()) {
    return fmt::format("\"{}\" must have {} axes", input.name, input.shape.size());
  }
  const Expr& expected = input.shape[misfit.axis];
  const int64_t implied = expected.evaluate(values);
  const std::string subject = fmt::format("axis {} of \"{}\"", misfit.axis, input.name);
  if (implied != shapes[misfit.input][misfit.axis]) {
    return fmt::format("{} must be {}, to agree with the other sizes", subject, implied);
  }
  return fmt::format("{} must be from {} to {}", subject, expected.range().min,
                     expected.range().max);
}

Ports describe_ports(const onnx::Model& model, std::span<const Signature* const> signatures) {
  AxisNames names;
  Ports ports = {describe(&Signature::inputs, model.graph.inputs, signatures, names),
                 describe(&Signature::outputs, model.graph.outputs, signatures, names)};
  for (const Signature* signature : signatures) {
    const host::HostProgram& host_program = signature->host_program;
    for (size_t i = 0; i < ports.inputs.size(); ++i) {
      ports.inputs[i].is_shape_input |= host_program.shape_inputs[i];
    }
    for (size_t i = 0; i < ports.outputs.size(); ++i) {
      for (const Expr& size : signature->outputs[i].shape) {
        ports.outputs[i].depends_on_data |= !host_program.is_set_before_running(size, true);
      }
    }
  }
  return ports;
}

void check_state(const TensorInfo& output, const TensorInfo& input) {
  const auto may_agree = [](int64_t a, int64_t b) { return a < 0 || b < 0 || a == b; };
  if (output.dtype != input.dtype || !std::ranges::equal(output.shape, input.shape, may_agree)) {
    fail(
        "output \"{}\" is {} {}, so it cannot be the state for input \"{}\", which is {} {}. The "
        "types must be equal, and an axis that grows must be exported as dynamic",
        output.name, to_string(output.dtype), shape_text(output), input.name,
        to_string(input.dtype), shape_text(input));
  }
}

void check_shape(const TensorInfo& input, const Dims& shape) {
  const auto fits = [](int64_t expected, int64_t size) {
    return size >= 0 && (expected < 0 || size == expected);
  };
  if (!std::ranges::equal(input.shape, shape, fits)) {
    fail("input \"{}\" has the shape {}, but the model takes {}", input.name, shape_text(shape),
         shape_text(input));
  }
}

}  // namespace quench
