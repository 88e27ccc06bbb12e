#include "cuda/run/tactic.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace quench::cuda {
namespace {

/// Nothing if the kernel has no work.
std::optional<std::array<unsigned, 3>> grid_for(const Kernel& kernel, const Bucket& bucket) {
  constexpr std::array<size_t, 3> limits = {std::numeric_limits<int>::max(), 65535, 65535};
  std::array<unsigned, 3> grid = {};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    const size_t blocks = round_up(greatest_value(kernel.grid[axis], bucket), kernel.cluster[axis]);
    if (blocks == 0) return std::nullopt;
    if (blocks > limits[axis]) {
      fail("these shapes need {} blocks along a grid's axis, and CUDA allows {}. Use smaller ones",
           blocks, limits[axis]);
    }
    grid[axis] = blocks;
  }
  return grid;
}

/// The least that keeps a multiprocessor from taking more than an even share of a small grid.
int shared_bytes_to_spread(const Gpu& gpu, const std::array<unsigned, 3>& grid) {
  constexpr int64_t most_blocks_each = 2;
  constexpr int system_bytes = 1024;  // For each block.
  constexpr int granule = 128;
  const int64_t share = (int64_t{grid[0]} * grid[1] * grid[2] - 1) / gpu.multiprocessors + 1;
  if (share > most_blocks_each) return 0;
  return static_cast<int>((gpu.shared_bytes + system_bytes) / (share + 1)) - system_bytes + granule;
}

const KernelCall* only_kernel(const Tactic& tactic) {
  return tactic.calls.size() == 1 ? std::get_if<KernelCall>(tactic.calls.data()) : nullptr;
}

Hints shared_out(Hints hints, unsigned blocks) {
  constexpr size_t least_share = 4 << 10;
  hints.block_share =
      static_cast<int>(round_up(std::max<size_t>(hints.bytes / blocks + 1, least_share)));
  return hints;
}

CUtensorMap encode(const TensorMap& map, const Bucket& bucket, const Addresses& addresses) {
  constexpr std::array types = {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
                                CU_TENSOR_MAP_DATA_TYPE_FLOAT16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                CU_TENSOR_MAP_DATA_TYPE_UINT8,   CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                CU_TENSOR_MAP_DATA_TYPE_UINT8};
  const auto element_bytes = static_cast<int>(byte_size(operand_type(map.math, 0)));
  std::vector<cuuint64_t> sizes;
  std::vector<cuuint64_t> strides;
  std::vector<cuuint32_t> box;
  std::vector<cuuint32_t> steps;
  for (const TensorMap::Axis& axis : map.axes) {
    sizes.push_back(std::max<int64_t>(greatest_value(axis.size, bucket), 1));
    strides.push_back(axis.stride * element_bytes);
    box.push_back(axis.box);
    steps.push_back(axis.step);
  }
  const int width = map.axes.front().box * element_bytes;
  const CUtensorMapSwizzle swizzle = width == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : width == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_128B;
  // Beside a short row may lie the other parts of a concat, which are not wanted.
  const bool is_short = sizes[0] * element_bytes <= 64 && strides[1] > 64;
  const CUtensorMapL2promotion promotion =
      is_short ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const Address first = map.buffer ? addresses.buffers[*map.buffer] : addresses.sizes;
  CUtensorMap encoded;
  check(driver().cuTensorMapEncodeTiled(
            &encoded, types.at(static_cast<size_t>(map.math)), sizes.size(),
            pointer_at(first + map.offset * element_bytes), sizes.data(), &strides[1], box.data(),
            steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode a TMA tensor map");
  return encoded;
}

Frontier record_kernel(GraphRecorder& recorder, const KernelCall& call, const Bucket& bucket,
                       const Addresses& addresses, const std::optional<Gpu>& spread,
                       const Frontier& after) {
  const Kernel& kernel = call.kernel;
  const auto grid = grid_for(kernel, bucket);
  if (!grid) return after;
  std::vector<Address> values = {addresses.sizes};
  for (const int buffer : kernel.buffers) values.push_back(addresses.buffers[buffer]);
  values.push_back(addresses.scratch);
  std::vector<CUtensorMap> maps;
  for (const TensorMap& map : kernel.tensor_maps) maps.push_back(encode(map, bucket, addresses));
  std::vector<void*> parameters;
  for (Address& value : values) parameters.push_back(&value);
  Hints hints = shared_out(addresses.hints, (*grid)[0]);
  parameters.push_back(&hints);
  const int shared_bytes =
      std::max(kernel.shared_bytes, spread ? shared_bytes_to_spread(*spread, *grid) : 0);
  for (CUtensorMap& map : maps) parameters.push_back(&map);
  std::vector<float> floats;
  for (const int position : kernel.parameters) floats.push_back(addresses.parameters[position]);
  for (float& value : floats) parameters.push_back(&value);
  return recorder.add_kernel({.function = call.loaded.function,
                              .parameters = parameters.data(),
                              .grid = *grid,
                              .threads = static_cast<unsigned>(kernel.threads),
                              .shared_bytes = static_cast<unsigned>(shared_bytes),
                              .cluster = kernel.cluster,
                              .waits = true},
                             after);
}

}  // namespace

Tactic Tactic::of(KernelTactic generated) {
  Tactic tactic;
  tactic.name = std::move(generated.name);
  tactic.scratch_bytes = generated.scratch_bytes;
  for (Kernel& kernel : generated.kernels) {
    tactic.calls.emplace_back(KernelCall{std::move(kernel), {}});
  }
  tactic.power_factor = generated.power_factor;
  return tactic;
}

bool Tactic::calls_library() const {
  return std::ranges::any_of(
      calls, [](const auto& call) { return std::holds_alternative<LibraryCall>(call); });
}

const Tactic* Tactic::padded_for(const Bucket& bucket) const {
  const int64_t most = greatest_value(rows, bucket);
  const auto found = padded.find({rows.evaluate(bucket.low), most});
  // The arena has room for what the bucket's corner needs.
  return found != padded.end() && rows.evaluate(bucket.high) == most ? found->second.get()
                                                                     : nullptr;
}

bool Tactic::can_run_backwards() const {
  const KernelCall* only = only_kernel(*this);
  return only != nullptr && only->kernel.is_reversible;
}

int64_t Tactic::blocks(const Bucket& bucket) const {
  const KernelCall* only = only_kernel(*this);
  // Unchecked: where the grid is too large, a lack of memory is the likelier cause to report.
  return only != nullptr
             ? round_up(greatest_value(only->kernel.grid[0], bucket), only->kernel.cluster[0])
             : 0;
}

bool Tactic::may_crowd(const Gpu& gpu, const Bucket& bucket) const {
  const KernelCall* only = only_kernel(*this);
  const auto grid = only != nullptr ? grid_for(only->kernel, bucket) : std::nullopt;
  return grid && gpu.launches_early() &&
         only->kernel.shared_bytes < shared_bytes_to_spread(gpu, *grid);
}

Tactic Tactic::spread_over(const Gpu& gpu) const {
  Tactic copy = *this;
  copy.name = spread_name();
  copy.spread = gpu;
  return copy;
}

std::vector<const std::string*> Tactic::sources() const {
  std::vector<const std::string*> list;
  for (const auto& call : calls) {
    if (const auto* generated = std::get_if<KernelCall>(&call)) {
      list.push_back(&generated->kernel.source);
    }
  }
  for (const auto& [range, other] : padded) {
    std::ranges::copy(other->sources(), std::back_inserter(list));
  }
  return list;
}

void Tactic::link(const KernelStore& store) {
  for (auto& call : calls) {
    if (auto* generated = std::get_if<KernelCall>(&call)) {
      generated->loaded = store.at(generated->kernel.source);
    }
  }
  for (const auto& [range, other] : padded) other->link(store);
}

size_t Tactic::workspace_bytes(const Bucket& bucket) const {
  size_t bytes = round_up(greatest_value(scratch_bytes, bucket));
  for (const OwnBuffer& buffer : buffers) {
    if (!buffer.converted_from) bytes += round_up(buffer.bytes());
  }
  return bytes;
}

void Tactic::place(Addresses& addresses, Address workspace,
                   const std::function<Address(int buffer, DType dtype)>& converted) const {
  for (const OwnBuffer& buffer : buffers) {
    if (buffer.converted_from) {
      addresses.buffers.push_back(converted(*buffer.converted_from, buffer.dtype));
    } else {
      addresses.buffers.push_back(workspace);
      workspace += round_up(buffer.bytes());
    }
  }
  addresses.scratch = workspace;
}

int Tactic::launch_count(const Bucket& bucket) const {
  int count = library_launches;
  for (const auto& call : calls) {
    const auto* generated = std::get_if<KernelCall>(&call);
    if (generated != nullptr && grid_for(generated->kernel, bucket)) ++count;
  }
  return count;
}

Frontier Tactic::record(GraphRecorder& recorder, const Bucket& bucket, const Addresses& addresses,
                        Frontier after) const {
  for (const auto& call : calls) {
    if (const auto* generated = std::get_if<KernelCall>(&call)) {
      after = record_kernel(recorder, *generated, bucket, addresses, spread, after);
    } else {
      after = recorder.add_calls(
          [&](CUstream stream) { std::get<LibraryCall>(call).enqueue(addresses, stream); }, after);
    }
  }
  return after;
}

}  // namespace quench::cuda
