#include "cuda/codegen/depthwise/depthwise.h"

#include "cuda/codegen/sizing.h"
#include "passes/depthwise.h"

namespace quench::cuda {
namespace {

SpatialAxis spatial_axis(const ConvTask& task, size_t i) {
  SpatialAxis axis = {task.result[i], task.x.shape[i], task.x.strides[i]};
  if (i == 0) return axis;
  axis.pad = task.conv.pads[i - 1];
  axis.window = static_cast<int>(task.w.shape[i].constant());
  axis.stride = static_cast<int>(task.conv.strides[i - 1]);
  return axis;
}

void add_sizes(KernelWriter& writer, const Depthwise& depthwise) {
  const SpatialAxis& down = depthwise.down;
  const SpatialAxis& across = depthwise.across;
  writer.add_constant("channels", depthwise.channels);
  writer.add_constant("window_height", down.window);
  writer.add_constant("window_width", across.window);
  writer.add_constant("stride_down", down.stride);
  writer.add_constant("stride_across", across.stride);
  writer.add_size("images", depthwise.images.size);
  writer.add_size("height", down.size);
  writer.add_size("width", across.size);
  writer.add_size("input_height", down.input_size);
  writer.add_size("input_width", across.input_size);
  writer.add_size("pad_above", down.pad);
  writer.add_size("pad_before", across.pad);
}

void add_operands(KernelWriter& writer, const Depthwise& depthwise) {
  const std::vector<Buffer>& buffers = depthwise.request.schedule.buffers;
  const Strided& x = depthwise.task.x;
  const Strided& w = depthwise.task.w;
  writer.add_member(fmt::format("using Element = {};", storage_type(buffers[x.buffer].dtype)));
  writer.add_constant("constant_weights", buffers[w.buffer].kind == Buffer::Kind::constant ? 1 : 0);
  writer.add_method("const Element* weights()",
                    fmt::format("    return {} + ({});\n", writer.pointer_to(w.buffer),
                                writer.text_of(w.offset)));
  writer.add_method(
      "const Element* input(index_t image, index_t y, index_t x)",
      fmt::format("    return {} + ({} + image * ({}) + y * ({}) + x * ({}));\n",
                  writer.pointer_to(x.buffer), writer.text_of(x.offset),
                  writer.text_of(depthwise.images.pitch), writer.text_of(depthwise.down.pitch),
                  writer.text_of(depthwise.across.pitch)));
}

}  // namespace

Depthwise::Depthwise(const TacticRequest& request)
    : request(request),
      task(std::get<ConvTask>(request.region.task)),
      channels(static_cast<int>(task.conv.groups)),
      element_bytes(static_cast<int>(byte_size(request.schedule.buffers[task.x.buffer].dtype))),
      piece_bytes(element_bytes * widest_vector(access_of(task.x), std::ssize(task.x.shape) - 1,
                                                channels, widest_access / element_bytes)),
      across(spatial_axis(task, task.x.shape.size() - 2)),
      down(spatial_axis(task, task.x.shape.size() - 3)),
      images(task.x.shape.size() == 4 ? spatial_axis(task, 0) : SpatialAxis()) {}

KernelWriter Depthwise::writer(int threads, int vector_width, int strip, int lines) const {
  KernelWriter writer(request.schedule, request.region);
  add_sizes(writer, *this);
  add_operands(writer, *this);
  writer.add_constant("threads", threads);
  writer.add_constant("vector_width", vector_width);
  writer.add_constant("strip", strip);
  writer.add_constant("lines", lines);
  writer.add_epilogue(request.region.body, vector_width, /*hoists_constants=*/true);
  return writer;
}

std::vector<KernelTactic> depthwise_tactics(const TacticRequest& request) {
  const auto* task = std::get_if<ConvTask>(&request.region.task);
  if (task == nullptr || !is_plain_depthwise(task->conv, task->w.shape)) return {};
  const Depthwise depthwise(request);
  const int count = std::min(request.effort, 4) + 1;
  std::vector<KernelTactic> tactics = sliding_depthwise_tactics(depthwise, count / 2 + 1);
  // Sliding mostly wins, unless a tall window takes so many registers that few warps are left.
  const bool slides_first = !tactics.empty() && depthwise.down.window <= 5;
  const int others = slides_first ? std::max(count - static_cast<int>(tactics.size()), 1) : count;
  const std::vector<KernelTactic> tiled = tiled_depthwise_tactics(depthwise, others);
  tactics.insert(tactics.begin() + (slides_first ? 1 : 0), tiled.begin(), tiled.end());
  return tactics;
}

}  // namespace quench::cuda
