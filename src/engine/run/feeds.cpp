#include "engine/run/feeds.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "engine/settings/names.h"

namespace quench {

void check_names(const Feeds& feeds, const std::vector<TensorInfo>& inputs) {
  const auto is_fed = [&](const TensorInfo& input) { return feeds.contains(input.name); };
  if (std::ranges::count_if(inputs, is_fed) == std::ssize(feeds)) return;
  for (const auto& [name, array] : feeds) input_position(inputs, name);
}

const Array& feed_for(const Feeds& feeds, const TensorInfo& input) {
  const auto feed = feeds.find(input.name);
  if (feed == feeds.end()) {
    fail("input \"{}\" is missing. It is {} {}", input.name, to_string(input.dtype),
         shape_text(input));
  }
  if (feed->second.dtype != input.dtype) {
    fail("input \"{}\" is {}, but the model takes {}. Convert it", input.name,
         to_string(feed->second.dtype), to_string(input.dtype));
  }
  return feed->second;
}

OutputAllocator allocate_into(std::vector<Array>& results, const std::vector<TensorInfo>& outputs) {
  return [&](size_t output, const Dims& shape) {
    const DType dtype = outputs[output].dtype;
    const auto bytes = std::make_shared<Bytes>(Bytes::allocate(size_in_bytes(dtype, shape)));
    results.push_back({dtype, shape, bytes->data(), bytes});
    return bytes->mutable_data();
  };
}

}  // namespace quench
