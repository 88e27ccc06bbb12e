#include "cuda/tune/trial_call.h"

namespace quench::cuda {

TrialCall::TrialCall(const Compiled& compiled, const Point& point)
    : point_(point),
      stream_(make_stream(compiled.context())),
      inputs_(compiled.arguments.inputs),
      outputs_(compiled.arguments.outputs) {
  for (const Buffer& buffer : compiled.buffers) {
    if (!belongs_to_caller(buffer)) continue;
    const int64_t count = greatest_value(buffer.size, Bucket::exactly(point));
    const size_t bytes = byte_size(buffer.dtype, count);
    void* data = memory_.emplace_back(allocate_memory(compiled.context(), bytes, "tuning")).get();
    compiled.resources->instruments().fill({address_of(data), count, buffer.dtype}, memory_.size(),
                                           stream());
    (buffer.kind == Buffer::Kind::input ? inputs_ : outputs_)[buffer.position] = data;
  }
}

}  // namespace quench::cuda
