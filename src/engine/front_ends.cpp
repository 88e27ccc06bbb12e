#include "engine/front_ends.h"

#include "cuda/cuda_device.h"
#include "cuda/driver/pointers.h"
#include "engine/build/internals.h"
#include "engine/run/runner.h"
#include "import/operators.h"

namespace quench {

const onnx::Model& source_of(const Model& model) { return Internals::source(model); }

Model model_of(onnx::Model source) { return Internals::make_model(std::move(source)); }

bool supports_operator(std::string_view op_type) {
  return importer::find_operator({.op_type = std::string(op_type)}) != nullptr;
}

bool locate_input(Context& context, size_t input, const void* pointer) {
  const cuda::MemoryKind kind = cuda::memory_kind(pointer);
  Internals::runner(context).set_input_location(input, kind == cuda::MemoryKind::host);
  return kind != cuda::MemoryKind::device;
}

std::shared_ptr<void> allocate_beside(const Engine& engine, size_t bytes) {
  return Internals::compiled(engine).device().allocate(bytes);
}

void record_event(const Engine& engine, void* event, Stream stream) {
  if (engine.cuda_ordinal() < 0) return;
  cuda::record_event(Internals::compiled(engine).device(), event, stream);
}

}  // namespace quench
