#include "engine/build/staged_calls.h"

#include "base/tensor.h"

namespace quench {
namespace {

class StagedFunction final : public DeviceFunction {
 public:
  StagedFunction(std::shared_ptr<Device> device, std::unique_ptr<DeviceFunction> function,
                 std::vector<DType> types)
      : device_(std::move(device)),
        stream_(device_->create_stream()),
        function_(std::move(function)),
        types_(std::move(types)) {}

  size_t set_shapes(std::span<const Dims> shapes) override {
    sizes_.clear();
    for (const Dims& shape : shapes) {
      sizes_.push_back(byte_size(types_[sizes_.size()], element_count(shape)));
    }
    sizes_.push_back(function_->set_shapes(shapes));
    return 0;
  }

  void enqueue(std::span<const void* const> inputs, std::span<void* const> outputs,
               void* /*workspace*/, Stream /*stream*/) override {
    std::vector<std::shared_ptr<void>> memory;
    std::vector<void*> staged;
    for (const size_t bytes : sizes_) {
      staged.push_back(memory.emplace_back(device_->allocate(bytes)).get());
    }
    const size_t first_output = inputs.size();
    for (size_t i = 0; i < inputs.size(); ++i) {
      device_->copy(staged[i], inputs[i], sizes_[i], stream_.get());
    }
    function_->enqueue({staged.data(), first_output}, {&staged[first_output], outputs.size()},
                       staged.back(), stream_.get());
    for (size_t i = 0; i < outputs.size(); ++i) {
      device_->copy(outputs[i], staged[first_output + i], sizes_[first_output + i], stream_.get());
    }
    device_->synchronize(stream_.get());
  }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<void> stream_;
  std::unique_ptr<DeviceFunction> function_;
  std::vector<DType> types_;
  std::vector<size_t> sizes_;  ///< In bytes: of the inputs, the outputs and the workspace.
};

}  // namespace

void stage_calls_through(const std::shared_ptr<Device>& device, host::HostProgram& program) {
  for (host::Part& part : program.parts) {
    if (!part.device_function) continue;
    std::vector<DType> types;
    for (const int slot : part.inputs) types.push_back(program.slots[slot].dtype);
    for (const int slot : part.outputs) types.push_back(program.slots[slot].dtype);
    part.device_function = [device, make = part.device_function, types] {
      return std::make_unique<StagedFunction>(device, make(), types);
    };
  }
}

}  // namespace quench
