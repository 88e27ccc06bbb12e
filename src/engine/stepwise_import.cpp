#include "engine/stepwise_import.h"

#include <algorithm>

#include "base/error.h"
#include "import/narrow_types.h"
#include "import/scope.h"
#include "ir/builder.h"

namespace quench {

struct StepwiseImport::State {
  onnx::Model model;  ///< Its graph is the current piece.
  ControlFlow flow;
  importer::Items items;  ///< By handle.
};

StepwiseImport::StepwiseImport(std::vector<onnx::Function> functions)
    : state_(std::make_unique<State>()) {
  state_->model.functions = std::move(functions);
}

StepwiseImport::~StepwiseImport() = default;

StepwiseImport::Handle StepwiseImport::declare(DType dtype, const Dims& shape) {
  Graph& graph = state_->flow.graph;
  const Expectation any;
  Shape sizes;
  for (const int64_t size : shape) {
    sizes.push_back(size < 0 ? graph.add_symbol(any.range, any.hint) : Expr(size));
  }
  const Value input = graph.add_input("", importer::stored_type(dtype), std::move(sizes));
  state_->items.push_back(importer::decode(input, dtype));
  return state_->items.size() - 1;
}

std::vector<StepwiseImport::Handle> StepwiseImport::run(onnx::Graph piece,
                                                        const onnx::Opsets& opsets,
                                                        const std::vector<Handle>& inputs) {
  // The graph compares small constants with later ones by content, when borrowed ones may be gone.
  constexpr size_t most_compared_bytes = 4096;
  for (auto& [name, tensor] : piece.initializers) {
    if (tensor.bytes.size() <= most_compared_bytes)
      tensor.bytes = Bytes::copy_of(tensor.bytes.text());
  }
  auto& [model, flow, items] = *state_;
  model.opsets = opsets;
  model.graph = std::move(piece);
  importer::Items arguments;
  for (const Handle input : inputs) arguments.push_back(items.at(input));

  const ImportOptions options = {.may_assume = false};
  importer::Import import{model, flow, options};
  std::vector<Handle> outputs;
  for (importer::Item& output : importer::Scope(import).run(model.graph, arguments)) {
    outputs.push_back(items.size());
    items.push_back(std::move(output));
  }
  return outputs;
}

std::optional<TensorType> StepwiseImport::type_of(Handle tensor) const {
  const importer::Item& item = state_->items.at(tensor);
  if (item.tensor == nullptr) return std::nullopt;
  Dims sizes;
  for (const Expr& size : item.tensor->shape) {
    sizes.push_back(size.is_constant() ? size.constant() : -1);
  }
  return TensorType{item.dtype, std::move(sizes)};
}

std::optional<int64_t> StepwiseImport::element_of(Handle tensor, int64_t position) const {
  const Value list = state_->items.at(tensor).tensor;
  if (list == nullptr || list->rank() > 1 || !is_integer(list->dtype)) return std::nullopt;
  const Value element = list->rank() == 0 ? list : ir::reindex(list, {}, {position});
  const std::optional<Expr> known = state_->flow.known(element);
  return known && known->is_constant() ? std::optional(known->constant()) : std::nullopt;
}

size_t StepwiseImport::mark() const { return state_->flow.graph.requirements.size(); }

void StepwiseImport::rewind(size_t mark) {
  std::vector<Requirement>& requirements = state_->flow.graph.requirements;
  requirements.resize(std::min(mark, requirements.size()));
}

}  // namespace quench
