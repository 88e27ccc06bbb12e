#pragma once

#include <set>
#include <string>

#include "engine/settings.h"
#include "import/import.h"

/// Which of a model's tensors are quantized for INT8, given their scales.
namespace quench {

/// Has the importer round each such tensor where it is read. The passes do the rest.
void quantize_on_import(const onnx::Model& model, const Settings& settings, ImportOptions& options);

/// Those that would be, if all had scales.
std::set<std::string> quantizable_tensors(const onnx::Model& model, ImportOptions options);

}  // namespace quench
