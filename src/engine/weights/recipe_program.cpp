#include "engine/weights/recipe_program.h"

#include <algorithm>
#include <unordered_map>

#include "ir/query.h"
#include "passes/pipeline.h"
#include "schedule/scheduler.h"

namespace quench {

std::vector<Bytes> allocate_together(Device& device, const std::vector<size_t>& sizes) {
  constexpr size_t alignment = 256;
  std::vector<size_t> offsets;
  size_t total = 0;
  for (const size_t size : sizes) {
    offsets.push_back(total);
    total += (size + alignment - 1) / alignment * alignment;
  }
  std::vector<Bytes> pieces;
  if (sizes.empty()) return pieces;
  const std::shared_ptr<void> memory = device.allocate(total);
  const Bytes all(memory, memory.get(), total);
  for (size_t i = 0; i < sizes.size(); ++i) pieces.push_back(all.slice(offsets[i], sizes[i]));
  return pieces;
}

RecipeProgram::RecipeProgram(std::vector<Value> recipes, Device& device, Cache& cache,
                             const Log& log)
    : recipes_(std::move(recipes)), device_(device) {
  Graph graph;
  std::unordered_map<Value, Value> copies;
  const std::vector<Value> nodes = nodes_behind(recipes_);
  for (const Value node : nodes) {
    if (const auto* weight = node->as<op::Input>()) {
      weights_.push_back(weight->position);
      copies[node] = graph.add_input("", node->dtype, node->shape);
      continue;
    }
    std::vector<Value> operands;
    for (const Value operand : node->operands) operands.push_back(copies.at(operand));
    copies[node] = graph.intern(node->op, node->dtype, node->shape, std::move(operands));
  }
  for (const Value recipe : recipes_) graph.outputs.push_back({"", copies.at(recipe)});

  // Only products need the passes, for the forms that the back ends expect.
  if (std::ranges::any_of(nodes, ir::is_product))
    optimize(graph, {device.target(), Precision::fp32});
  program_ = device.compile(make_schedule(graph, device.target(), Precision::fp32),
                            {.cache = &cache, .log = log, .effort = 0});
}

std::vector<Bytes> RecipeProgram::run(std::span<const void* const> weights, Stream stream) const {
  std::vector<size_t> sizes;
  for (const Value recipe : recipes_) {
    sizes.push_back(byte_size(recipe->dtype, recipe->size().constant()));
  }
  std::vector<Bytes> results = allocate_together(device_, sizes);
  std::vector<void*> outputs;
  for (const Bytes& result : results) outputs.push_back(result.mutable_data());
  const std::unique_ptr<Executor> executor = program_->create_executor();
  executor->run({.inputs = weights, .outputs = outputs, .stream = stream});
  device_.synchronize(stream);
  return results;
}

}  // namespace quench
