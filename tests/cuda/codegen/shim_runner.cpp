#include "cuda/codegen/shim_runner.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "cuda/codegen/shim_compiler.h"
#include "cuda/shim/launch.h"

namespace quench::testing {
namespace {

using shim::Argument;
using shim::Command;

/// Enough to spread the cost of starting the compiler, and few enough to keep all cores busy.
constexpr size_t kernels_per_program = 40;

Tensor output_for(const ShimRun& run, const PortInfo& port) {
  return Tensor::allocate(port.dtype, evaluate(port.shape, run.symbols));
}

int owner_of(const ShimRun& run, int buffer) {
  return run.schedule.buffers[buffer].alias.value_or(buffer);
}

/// Grids are made for the greatest sizes of a bucket, so those here are for more than the run's.
std::vector<int64_t> greater_symbols(const ShimRun& run) {
  std::vector<int64_t> symbols = run.symbols;
  for (size_t id = 0; id < run.schedule.symbols.size(); ++id) {
    const int64_t most = run.schedule.symbols[id].range().max;
    symbols[id] = std::max(symbols[id], std::min(symbols[id] + symbols[id] / 2 + 1, most));
  }
  return symbols;
}

/// The runs that share a program.
struct Batch {
  std::vector<size_t> runs;
  std::vector<std::string> kernels;
  std::string job;
  int launches = 0;

  template <typename... Words>
  void put(Words... words) {
    for (const auto word : {static_cast<long long>(words)...}) put_raw(word);
  }
  template <typename T>
  void put_raw(const T& value) {
    job.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put_text(std::string_view text) {
    put(text.size());
    job += text;
  }

  void add_buffers(const ShimRun& run) {
    for (const Buffer& buffer : run.schedule.buffers) {
      const bool is_constant = buffer.kind == Buffer::Kind::constant;
      put(Command::buffer, byte_size(buffer.dtype, buffer.size.evaluate(run.symbols)), is_constant);
      if (buffer.kind == Buffer::Kind::input) {
        put_text(run.inputs[buffer.position].bytes.text());
      } else {
        put_text(is_constant ? convert(buffer.constant, buffer.dtype).bytes.text() : "");
      }
    }
  }

  void add_tensor_map(const ShimRun& run, const cuda::TensorMap& map) {
    const DType dtype = operand_type(map.math, 0);
    shim::TensorMap encoded = {0, static_cast<long long>(byte_size(dtype)),
                               map.math == Math::tf32 ? 1 : 0, std::ssize(map.axes)};
    for (size_t i = 0; i < map.axes.size(); ++i) {
      const auto& [size, stride, box, step] = map.axes[i];
      encoded.axes[i] = {size.evaluate(run.symbols), stride, box, step};
    }
    if (map.buffer) {
      put(Argument::tensor_map, owner_of(run, *map.buffer), map.offset * encoded.element_bytes);
    } else {
      put(Argument::address_space_map);
    }
    put_raw(encoded);
  }

  void add_launch(const ShimRun& run, const cuda::Kernel& kernel, std::string_view name,
                  size_t scratch) {
    const auto known = std::ranges::find(kernels, kernel.source) - kernels.begin();
    if (known == std::ssize(kernels)) kernels.push_back(kernel.source);
    put(Command::launch);
    put_text(fmt::format("kernel{}: {}", known, name));
    put(known);
    for (const Expr& blocks : kernel.grid) put(blocks.evaluate(greater_symbols(run)));
    put(kernel.cluster[0], kernel.cluster[1], kernel.cluster[2], kernel.threads,
        kernel.shared_bytes,
        kernel.buffers.size() + 2 + kernel.tensor_maps.size() + kernel.parameters.size());
    // Only decoding reads inputs early. Other kernels' samples have inputs for what kernels write.
    const bool is_early = kernel.source.find("prefetch_k(") != std::string::npos;
    for (const int buffer : kernel.buffers) {
      const Buffer::Kind kind = run.schedule.buffers[buffer].kind;
      const bool has_slot = kind == Buffer::Kind::input || kind == Buffer::Kind::output;
      const Argument slot =
          is_early && kind == Buffer::Kind::input ? Argument::early_slot : Argument::slot;
      put(has_slot ? slot : Argument::pointer, owner_of(run, buffer));
    }
    put(Argument::pointer, scratch);
    put(Argument::by_value, sizeof(cuda::Hints));
    put_raw(cuda::Hints{.backwards = ++launches % 2});
    for (const cuda::TensorMap& map : kernel.tensor_maps) add_tensor_map(run, map);
    for (const int parameter : kernel.parameters) {
      put(Argument::by_value, sizeof(float));
      put_raw(run.schedule.parameters[parameter]);
    }
  }

  void add(const ShimRun& run, size_t index) {
    runs.push_back(index);
    put(Command::reset, run.symbols.size());
    for (const int64_t symbol : run.symbols) put(symbol);
    add_buffers(run);
    const std::vector<Buffer>& buffers = run.schedule.buffers;
    for (size_t region = 0; region < run.tactics.size(); ++region) {
      const cuda::KernelTactic& tactic = run.tactics[region];
      put(Command::buffer, tactic.scratch_bytes.evaluate(run.symbols), false, 0);
      for (const cuda::Kernel& kernel : tactic.kernels) {
        add_launch(run, kernel,
                   fmt::format("run {} {}, region {}, {}", index, run.name, region, tactic.name),
                   buffers.size() + region);
      }
    }
    for (int position = 0; position < std::ssize(run.schedule.outputs); ++position) {
      const auto output = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
        return buffer.kind == Buffer::Kind::output && buffer.position == position;
      });
      put(Command::respond, output - buffers.begin());
    }
  }
};

}  // namespace

std::vector<ShimRun> runs_of_every_tactic(const Schedule& schedule,
                                          const std::vector<Tensor>& inputs,
                                          const std::vector<int64_t>& symbols,
                                          const cuda::Gpu& gpu) {
  std::vector<std::vector<cuda::KernelTactic>> choices;
  size_t most = 1;
  for (const Region& region : schedule.regions) {
    choices.push_back(cuda::kernel_tactics({schedule, region, gpu, symbols}));
    most = std::max(most, choices.back().size());
  }
  std::vector<ShimRun> runs(most, {schedule, {}, inputs, symbols});
  for (size_t i = 0; i < most; ++i) {
    for (const auto& tactics : choices) runs[i].tactics.push_back(tactics[i % tactics.size()]);
  }
  return runs;
}

std::vector<std::vector<Tensor>> run_on_shim(const std::vector<ShimRun>& runs) {
  std::vector<Batch> batches;
  for (size_t i = 0; i < runs.size(); ++i) {
    if (batches.empty() || batches.back().kernels.size() >= kernels_per_program) {
      batches.emplace_back();
    }
    batches.back().add(runs[i], i);
  }

  std::vector<std::vector<Tensor>> outputs(runs.size());
  parallel_for(std::ssize(batches), [&](int64_t item, int) {
    const Batch& batch = batches[item];
    const Bytes response = run_shim_job(compile_for_shim(batch.kernels), batch.job);
    size_t used = 0;
    for (const size_t run : batch.runs) {
      for (const PortInfo& port : runs[run].schedule.outputs) {
        Tensor tensor = output_for(runs[run], port);
        ensure(used + tensor.bytes.size() <= response.size(), "the shim returns every output");
        tensor.bytes = response.slice(used, tensor.bytes.size());
        used += tensor.bytes.size();
        outputs[run].push_back(std::move(tensor));
      }
    }
  });
  return outputs;
}

}  // namespace quench::testing
