#include "engine/run/staging.h"

#include <algorithm>

namespace quench {
namespace {

constexpr size_t required_alignment = 16;
constexpr size_t staged_alignment = 256;

uintptr_t start_of(const CallerBuffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.pointer);
}

uintptr_t end_of(const CallerBuffer& buffer) { return start_of(buffer) + buffer.bytes; }

}  // namespace

std::span<void* const> Staging::stage_inputs(const Queue& queue,
                                             std::span<const CallerBuffer> inputs) {
  in_place_.clear();
  stage(queue, inputs, inputs_);
  for (const auto& [port, original, offset] : inputs_.staged) {
    queue.copy(inputs_.pointers[port], original.pointer, original.bytes);
  }
  return inputs_.pointers;
}

std::span<void* const> Staging::stage_outputs(const Queue& queue,
                                              std::span<const CallerBuffer> outputs) {
  stage(queue, outputs, outputs_);
  return outputs_.pointers;
}

void Staging::finish(const Queue& queue) const {
  for (const auto& [port, original, offset] : outputs_.staged) {
    queue.copy(const_cast<void*>(original.pointer), outputs_.pointers[port], original.bytes);
  }
}

void Staging::stage(const Queue& queue, std::span<const CallerBuffer> buffers, Side& side) {
  const bool on_gpu = queue.device.cuda_ordinal() >= 0;
  side.pointers.assign(buffers.size(), nullptr);
  side.staged.clear();
  size_t total = 0;
  for (size_t port = 0; port < buffers.size(); ++port) {
    const CallerBuffer& buffer = buffers[port];
    if (buffer.bytes == 0) continue;
    if ((buffer.on_host && on_gpu) || start_of(buffer) % required_alignment != 0 ||
        (&side == &outputs_ && overlaps_another(buffer))) {
      side.staged.push_back({port, buffer, total});
      total += (buffer.bytes + staged_alignment - 1) / staged_alignment * staged_alignment;
    } else {
      side.pointers[port] = const_cast<void*>(buffer.pointer);
      in_place_.push_back(buffer);
    }
  }
  if (total == 0) return;
  std::byte* const memory = side.memory.reserve(queue, total);
  for (const Staged& staged : side.staged) side.pointers[staged.port] = memory + staged.offset;
}

bool Staging::overlaps_another(const CallerBuffer& buffer) const {
  const auto overlaps = std::ranges::count_if(in_place_, [&](const CallerBuffer& other) {
    return std::max(start_of(buffer), start_of(other)) < std::min(end_of(buffer), end_of(other));
  });
  return overlaps > (buffer.is_its_input ? 1 : 0);
}

}  // namespace quench
