#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"

namespace quench {

/// Pieces of one allocation of the device, in order, each 256-byte aligned.
std::vector<Bytes> allocate_together(Device& device, const std::vector<size_t>& sizes);

/// Recipes compiled for a device, like any other graph.
class RecipeProgram {
 public:
  RecipeProgram(std::vector<Value> recipes, Device& device, Cache& cache, const Log& log);

  const std::vector<Value>& recipes() const { return recipes_; }
  /// The positions of the weights that it reads.
  const std::vector<size_t>& weights() const { return weights_; }

  /// Takes each of those in device memory. Gives each recipe's elements, allocated together. Waits.
  std::vector<Bytes> run(std::span<const void* const> weights, Stream stream) const;

 private:
  std::vector<Value> recipes_;
  Device& device_;
  std::vector<size_t> weights_;
  std::unique_ptr<Program> program_;
};

}  // namespace quench
