#pragma once

#include <quench/quench.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/settings/settings.h"
#include "engine/weights/held_model.h"
#include "import/import.h"
#include "ir/recipes.h"

namespace quench {

/// Has the importer give the model's weights their recipes, and round them if the engine is
/// compact.
void trace_weights_on_import(const onnx::Model& model, const Settings& settings,
                             ir::Recipes& recipes, ImportOptions& options);

/// The main graph's initializers, by name. Of two with one name, the later counts.
class NamedWeights {
 public:
  explicit NamedWeights(const onnx::Graph& graph);

  const std::vector<WeightInfo>& list() const { return list_; }
  const std::string& name_at(size_t position) const { return names_[position]; }
  /// With its position. Throws Error if there is none.
  std::pair<size_t, const WeightInfo&> find(const std::string& name) const;

  /// Borrows the arrays. Throws Error for a wrong name, type or shape.
  WeightContents check(const NamedArrays& arrays) const;

 private:
  struct Place {
    size_t position;
    size_t in_list;
  };

  std::vector<WeightInfo> list_;
  std::vector<std::string> names_;
  std::map<std::string, Place> places_;
};

NamedArrays weights_of(const onnx::Model& model);

/// Throws Error unless `other` has the same nodes. If its Constant nodes or its subgraphs' weights
/// have other values, gives `own` with copies of those.
std::optional<onnx::Model> with_inner_tensors_of(const onnx::Model& own, const onnx::Model& other);

}  // namespace quench
