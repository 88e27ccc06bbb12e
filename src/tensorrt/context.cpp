#include "tensorrt/context.h"

#include <quench/errors.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/tensor.h"
#include "engine/front_ends.h"
#include "tensorrt/inspector.h"
#include "tensorrt/shape_outputs.h"

namespace quench::tensorrt {
namespace {

/// The address may have any alignment.
template <typename Integer>
Dims read_integers(const void* address, size_t count) {
  std::vector<Integer> values(count);
  if (count > 0) std::memcpy(values.data(), address, count * sizeof(Integer));
  return {values.begin(), values.end()};
}

/// TensorRT's shape tensors have a fixed shape, and at most this many elements.
bool could_give_sizes(const IoTensor& input) {
  constexpr int64_t most_elements = 64;
  return input.is_shape_input ||
         (!is_dynamic(input.shape) && element_count(input.shape) <= most_elements);
}

}  // namespace

ExecutionContext::ExecutionContext(CudaEngine engine)
    : engine_(std::move(engine)),
      plugin_resources_(std::make_shared<PluginResources>(engine_.compiled())),
      context_(engine_.create_context(0)),
      addresses_(engine_.tensors().size()),
      may_be_anywhere_(addresses_.size()),
      is_on_device_(engine_.input_count()) {
  context_.on_bad_index(
      [log = engine_.log()](std::string_view message) { log.write(Severity::error, message); });
  for (size_t input = 0; input < engine_.input_count(); ++input) {
    input_shapes_.push_back(implied_shape(input));
    if (engine_.input(input).is_shape_input) shape_inputs_.push_back(input);
    may_be_anywhere_[input] =
        engine_.compiled().cuda_ordinal() >= 0 && could_give_sizes(engine_.input(input));
  }
  for (size_t tensor = 0; tensor < addresses_.size(); ++tensor) {
    if (engine_.tensor(tensor).is_shape_output) shape_outputs_.push_back(tensor);
  }
  set_batch_size(1);
  depends_on_data_ = std::ranges::any_of(engine_.tensors(), &IoTensor::depends_on_data);
}

// Inputs' shapes

/// An input need not be set if the profile leaves no choice.
std::optional<Dims> ExecutionContext::implied_shape(size_t input) const {
  const IoTensor& tensor = engine_.input(input);
  const std::optional<ShapeRange>& range = tensor.ranges[profile_];
  if (range && range->min == range->max) return range->min;
  return is_dynamic(tensor.shape) ? std::nullopt : std::optional(tensor.shape);
}

void ExecutionContext::set_profile(int64_t profile) {
  engine_.check_profile(profile);
  if (profile == profile_) return;
  profile_ = profile;
  output_shapes_.reset();
  for (size_t input = 0; input < input_shapes_.size(); ++input) {
    std::optional<Dims>& given = input_shapes_[input];
    if (!given || !engine_.allows(input, profile, *given)) given = implied_shape(input);
  }
}

void ExecutionContext::set_input_shape(size_t input, const Dims& shape) {
  engine_.check_shape(input, profile_, shape);
  if (input_shapes_[input] == shape) return;
  input_shapes_[input] = shape;
  output_shapes_.reset();
}

void ExecutionContext::set_batch_size(int64_t size) {
  const std::optional<int64_t>& most = engine_.metadata().max_batch_size;
  if (!most) return;
  if (size < 1 || size > *most) {
    fail(
        "the batch size is {}, but the engine takes 1 to {}. Build it with a larger max_batch_size",
        size, *most);
  }
  for (size_t input = 0; input < input_shapes_.size(); ++input) {
    Dims shape = engine_.without_batch(engine_.input(input).shape);
    shape.insert(shape.begin(), size);
    set_input_shape(input, shape);
  }
}

void ExecutionContext::set_shape_values(size_t input, Dims values) {
  const IoTensor& tensor = engine_.tensor(input);
  if (!tensor.is_shape_input) fail("\"{}\" is no shape input. Use set_binding_shape", tensor.name);
  given_values_[input] = std::move(values);
}

bool ExecutionContext::has_all_shapes() const {
  return std::ranges::all_of(input_shapes_, [](const auto& given) { return given.has_value(); });
}

bool ExecutionContext::has_values(size_t input) const {
  return given_values_.contains(input) || addresses_[input] != nullptr;
}

bool ExecutionContext::has_all_shape_values() const {
  return std::ranges::all_of(shape_inputs_, [&](size_t input) { return has_values(input); });
}

/// Read each time, since host memory may have changed since its address was given.
Dims ExecutionContext::values_of(size_t input) const {
  if (given_values_.contains(input)) return given_values_.at(input);
  const IoTensor& tensor = engine_.input(input);
  if (!has_values(input)) {
    fail("\"{}\" is a shape input. Give set_tensor_address host memory", tensor.name);
  }
  const Dims& sizes = *input_shapes_[input];
  const size_t count = std::accumulate(sizes.begin(), sizes.end(), size_t{1}, std::multiplies());
  return tensor.dtype == DType::i64 ? read_integers<int64_t>(addresses_[input], count)
                                    : read_integers<int32_t>(addresses_[input], count);
}

std::vector<std::string> ExecutionContext::missing_inputs() const {
  std::vector<std::string> names;
  for (size_t input = 0; input < input_shapes_.size(); ++input) {
    const IoTensor& tensor = engine_.input(input);
    const bool lacks_values = tensor.is_shape_input && !has_values(input);
    if (!input_shapes_[input] || lacks_values) names.push_back(tensor.name);
  }
  return names;
}

// Outputs' shapes

void ExecutionContext::infer_output_shapes() {
  if (output_shapes_ && shape_inputs_.empty()) return;
  for (size_t input = 0; input < input_shapes_.size(); ++input) {
    if (input_shapes_[input]) continue;
    const IoTensor& tensor = engine_.input(input);
    fail("input \"{}\" is dynamic, {}. Call set_input_shape", tensor.name,
         tuple_text(tensor.shape));
  }
  std::map<size_t, Dims> values;
  for (const size_t input : shape_inputs_) {
    // A run reads those on the device itself, in the stream's order.
    if (!is_on_device_[input] || given_values_.contains(input)) values[input] = values_of(input);
  }
  if (output_shapes_ && values == inferred_from_) return;

  output_shapes_.reset();
  context_.prefer_profile(engine_.tuned_profile(profile_));
  for (size_t input = 0; input < input_shapes_.size(); ++input) {
    context_.set_input_shape(input, *input_shapes_[input]);
  }
  for (const auto& [input, elements] : values) context_.set_input_values(input, elements);
  std::vector<Dims> shapes(addresses_.size() - input_shapes_.size());
  for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = context_.output_shape(i);
  output_shapes_ = std::move(shapes);
  inferred_from_ = std::move(values);
}

std::vector<std::string> ExecutionContext::infer_shapes() {
  std::vector<std::string> missing = missing_inputs();
  if (!missing.empty()) return missing;
  infer_output_shapes();
  write_shape_outputs();
  return {};
}

void ExecutionContext::write_shape_outputs() const {
  for (const size_t tensor : shape_outputs_) {
    const Dims& encoded = (*output_shapes_)[tensor - input_shapes_.size()];
    if (addresses_[tensor] == nullptr || is_dynamic(encoded)) continue;
    decode_shape_output(encoded, engine_.tensor(tensor).dtype, addresses_[tensor]);
  }
}

Dims ExecutionContext::shape_values(size_t tensor) {
  const IoTensor& asked = engine_.tensor(tensor);
  if (!asked.is_shape_tensor()) fail("\"{}\" is no shape input or shape output", asked.name);
  infer_output_shapes();
  if (asked.is_input) return values_of(tensor);
  const Dims& encoded = (*output_shapes_)[tensor - input_shapes_.size()];
  if (is_dynamic(encoded)) fail("only a run gives \"{}\". Read it at its address", asked.name);
  return {encoded.begin() + 1, encoded.end()};
}

bool ExecutionContext::knows_shape(size_t tensor) const {
  return tensor < input_shapes_.size() || (output_shapes_ && shape_inputs_.empty());
}

Dims ExecutionContext::shape(size_t tensor) {
  const Dims& declared = engine_.tensor(tensor).shape;
  if (tensor < input_shapes_.size()) return input_shapes_[tensor].value_or(declared);
  if (engine_.tensor(tensor).is_shape_output) return declared;
  if (!has_all_shapes() || !has_all_shape_values()) return declared;
  infer_output_shapes();
  return (*output_shapes_)[tensor - input_shapes_.size()];
}

int64_t ExecutionContext::max_output_size(size_t output) {
  const IoTensor& tensor = engine_.tensor(output);
  if (tensor.is_input || !infer_shapes().empty()) return -1;
  const Dims largest = tensor.is_shape_output
                           ? tensor.shape
                           : context_.largest_output_shape(output - input_shapes_.size());
  return is_dynamic(largest) ? -1 : static_cast<int64_t>(size_in_bytes(tensor.dtype, largest));
}

// Memory

void ExecutionContext::set_address(size_t tensor, void* memory) {
  if (std::exchange(addresses_.at(tensor), memory) == memory || !may_be_anywhere_[tensor]) return;
  is_on_device_[tensor] = memory != nullptr && !locate_input(context_, tensor, memory);
  if (engine_.tensor(tensor).is_shape_input) output_shapes_.reset();
}

void ExecutionContext::set_bindings(std::span<void* const> bindings) {
  const size_t count = addresses_.size();
  const size_t first = bindings.size() > count ? profile_ * count : 0;
  if (bindings.size() < first + count) {
    const auto names = engine_.binding_names().begin();
    fail("{} bindings are given for {}: {}", bindings.size(), first + count,
         list_text({names, names + static_cast<ptrdiff_t>(first + count)}));
  }
  for (size_t tensor = 0; tensor < count; ++tensor) set_address(tensor, bindings[first + tensor]);
}

void ExecutionContext::set_output_allocator(size_t output, Allocator allocator) {
  const IoTensor& tensor = engine_.tensor(output);
  if (tensor.is_shape_output) fail("\"{}\" is a shape output. Give it host memory", tensor.name);
  if (tensor.is_input) fail("only an output can have an allocator, and '{}' is none", tensor.name);
  if (allocator) {
    allocators_[output] = std::move(allocator);
  } else {
    allocators_.erase(output);
  }
}

void* ExecutionContext::allocate(size_t tensor, const Dims& shape, Stream stream) const {
  const IoTensor& output = engine_.tensor(tensor);
  if (output.is_shape_output && addresses_[tensor] != nullptr) {
    decode_shape_output(shape, output.dtype, addresses_[tensor]);
  }
  const auto found = allocators_.find(tensor);
  if (found == allocators_.end()) return addresses_[tensor];
  const Allocator allocator = found->second;  // It may replace itself.
  const size_t bytes = std::max<size_t>(size_in_bytes(output.dtype, shape), 1);
  void* const memory = allocator({.tensor = output.name,
                                  .memory = addresses_[tensor],
                                  .bytes = bytes,
                                  .stream = stream,
                                  .shape = shape});
  if (memory == nullptr) {
    fail("the allocator of output \"{}\" gave no memory for {} bytes", output.name, bytes);
  }
  return memory;
}

void ExecutionContext::set_device_memory(void* memory, std::optional<size_t> bytes) {
  // With no size, count on no more than any that the caller can have been told.
  if (!bytes)
    bytes = std::min(engine_.device_memory_size(profile_), memory_needed_.value_or(SIZE_MAX));
  context_.lend_memory(memory, *bytes);
}

size_t ExecutionContext::update_device_memory_size_for_shapes() {
  infer_output_shapes();
  memory_needed_ = context_.inspect().arena_bytes + memory_alignment;
  return *memory_needed_;
}

// Running

void ExecutionContext::launch(Stream stream) {
  const std::span<void* const> addresses = addresses_;
  const std::span<void* const> inputs = addresses.first(input_shapes_.size());
  if (!profiler && allocators_.empty() && !depends_on_data_) {
    return context_.enqueue(inputs, addresses.subspan(inputs.size()), stream);
  }
  const OutputAllocator allocate_output = [this, stream](size_t output, const Dims& sizes) {
    return allocate(input_shapes_.size() + output, sizes, stream);
  };
  if (!profiler) return context_.enqueue(inputs, allocate_output, stream);

  const std::vector<Step> steps = context_.profile(inputs, allocate_output, stream).steps;
  layer_times_.clear();
  for (std::string& name : layer_names(steps)) {
    layer_times_.emplace_back(std::move(name), steps[layer_times_.size()].milliseconds.value_or(0));
  }
}

void ExecutionContext::run(Stream stream, bool wait, void* event) {
  infer_output_shapes();
  write_shape_outputs();
  try {
    const PluginResources::Offer offer(plugin_resources_);
    launch(stream);
  } catch (const DetailedError& error) {
    if (error.details().kind != ErrorKind::null_pointer) throw;
    throw DetailedError(fmt::format("{}. Give it with set_tensor_address", error.what()),
                        error.details());
  }
  // Even the last kernel may read an input.
  if (event == nullptr) event = input_consumed;
  if (event != nullptr) record_event(engine_.compiled(), event, stream);
  if (profiler) {
    if (wait || enqueue_emits_profile) report_to_profiler();
  } else if (wait || debug_sync) {
    context_.synchronize(stream);
  }
}

void ExecutionContext::report_to_profiler() const {
  if (!profiler) fail("the context has no profiler. Set context.profiler, then run");
  // Copies, since the profiler may run the context again or replace itself.
  const Profiler report = profiler;
  for (const auto& [layer, milliseconds] : std::vector(layer_times_)) report(layer, milliseconds);
}

}  // namespace quench::tensorrt
