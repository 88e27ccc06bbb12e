#include "tensorrt/shape_outputs.h"

#include <cstring>

#include "base/tensor.h"

namespace quench::tensorrt {

void encode_shape_outputs(Network& network, PlanMetadata& metadata) {
  if (network.shape_outputs().empty()) return;
  // All are marked again, so that they keep their order.
  for (TensorId id : std::vector(network.outputs())) {
    const bool is_shape_output = network.shape_outputs().contains(id);
    network.unmark_output(id);
    if (is_shape_output) {
      const NetworkTensor original = network.tensor(id);
      metadata.shape_outputs[original.name] = network.shape_of(id).value_or(Dims()).size();
      id = *network.layer(network.add_layer(LayerType::shape_output, {id})).first_output();
      network.tensor(id).name = original.name;
      network.tensor(id).dtype = original.dtype;
    }
    network.mark_output(id);
  }
}

void decode_shape_output(const Dims& encoded, DType dtype, void* address) {
  const Dims values(encoded.begin() + 1, encoded.end());
  if (values.empty()) return;
  const Tensor list = convert(Tensor::of_integers({std::ssize(values)}, values), dtype);
  std::memcpy(address, list.bytes.data(), list.bytes.size());
}

}  // namespace quench::tensorrt
