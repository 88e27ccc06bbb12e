#pragma once

#include <quench/quench.h>

#include <string_view>

#include "onnx/model.h"

/// What a front end in this repository needs, beyond the public API.
namespace quench {

const onnx::Model& source_of(const Model& model);
Model model_of(onnx::Model source);

/// In ONNX's default domain.
bool supports_operator(std::string_view op_type);

/// Asks the GPU's driver where that memory is, and has the context's runs read the input from
/// there. Gives whether the host can read it.
bool locate_input(Context& context, size_t input, const void* pointer);

/// Memory of the engine's device, at a multiple of 256. Freeing it waits for the device.
std::shared_ptr<void> allocate_beside(const Engine& engine, size_t bytes);

/// Records a CUDA event of the caller's. On the CPU, whose runs end before they return, it does
/// not.
void record_event(const Engine& engine, void* event, Stream stream);

}  // namespace quench
