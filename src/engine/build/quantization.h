#pragma once

#include <map>
#include <string>

#include "engine/settings/settings.h"
#include "import/import.h"

/// Which of a model's tensors are quantized for INT8 or FP8, given their scales.
namespace quench {

/// Has the importer round each such tensor where it is read. The passes do the rest. If `gated`,
/// the model's last inputs are a bool for each scale, in order, that says whether to round.
void quantize_on_import(const onnx::Model& model, const Settings& settings, bool gated,
                        ImportOptions& options);

/// Those that would be, if all had scales, each with about how much its readers multiply.
std::map<std::string, double> quantizable_tensors(const onnx::Model& model, Precision precision,
                                                  ImportOptions options);

}  // namespace quench
