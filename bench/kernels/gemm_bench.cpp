// Checks and times GEMM kernels on a GPU, one line for each.
//
//   gemm_bench [PLANS [PART-OF-NAME]]   Quench's likeliest plans (5), for some shapes (all)
//   gemm_bench libraries [PART-OF-NAME]   cuBLASLt's and cuDNN's algorithms
//
// QUENCH_PORTABLE and QUENCH_ARCH apply.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "base/error.h"
#include "base/parallel.h"
#include "cuda/codegen/gemm/plan.h"
#include "cuda/libraries/library_tactics.h"
#include "cuda/run/instruments.h"
#include "cuda/run/switches.h"
#include "cuda/run/tactic.h"
#include "gemm_shapes.h"

namespace quench::cuda {
namespace {

using testing::GemmCase;

/// A kernel's time is the difference between two chains of it, which leaves out their ends.
constexpr int short_chain = 2;
constexpr int long_chain = 10;
constexpr int replays = 5;
constexpr int samples = 1024;
constexpr size_t workspace_bytes = size_t{512} << 20U;

Context switched_context() {
  Context context = bind_context(std::nullopt);
  context.gpu = Switches::from_environment().applied_to(context.gpu);
  return context;
}

struct Bench {
  Context context = switched_context();
  ContextScope scope{context};
  Owned<CUstream> stream = make_stream(context);
  Instruments instruments{context};
  Stopwatch stopwatch{context, instruments, 4};
  size_t filler_bytes = 2 * context.l2_bytes;
  DeviceMemory workspace = allocate_memory(context, workspace_bytes, "the libraries");
  DeviceMemory filler = allocate_memory(context, filler_bytes, "emptying the cache");
};

/// One GEMM's buffers. As in a model, each link of a chain has weights of its own.
class Trial {
 public:
  Trial(const Bench& bench, const GemmCase& gemm) : bench_(bench) {
    for (const Buffer& buffer : gemm.schedule.buffers) {
      const Elements elements = allocate(buffer, buffers_.size());
      buffers_.push_back(elements);
      contents_.push_back(download(elements));
      addresses_.buffers.push_back(buffer.kind == Buffer::Kind::input ? slot_for(elements.data)
                                                                      : elements.data);
    }
    for (Address& copy : weights_) {
      copy = allocate(gemm.schedule.buffers[GemmCase::b], GemmCase::b).data;
    }
    std::mt19937_64 random(1);
    const int64_t count = buffers_[GemmCase::result].count;
    positions_ = {0, count - 1};
    while (positions_.size() < samples)
      positions_.push_back(static_cast<int64_t>(random() % count));
    expected_.resize(samples);
    parallel_for(samples, [&](int64_t i, int /*worker*/) {
      expected_[i] = gemm.expected(contents_, {}, positions_[i]);
    });
  }

  /// With the weights not in the cache.
  double microseconds(const Tactic& tactic) {
    addresses_.buffers.resize(buffers_.size());
    tactic.place(addresses_, address_of(bench_.workspace.get()), [&](int id, DType dtype) {
      return allocate({.dtype = dtype, .size = buffers_[id].count}, id).data;
    });
    Instruments::erase(buffers_[GemmCase::result], stream());
    const ExecutableGraph graph(
        bench_.context, stream(), [&](GraphRecorder& recorder, const Frontier& start) {
          return add_chain(recorder, tactic, long_chain, 2,
                           add_chain(recorder, tactic, short_chain, 0, start));
        });
    std::vector<double> times;
    for (int i = 0; i < replays; ++i) {
      const std::vector<double> laps = bench_.stopwatch.laps(graph, 4, stream());
      times.push_back((laps[2] - laps[0]) / (long_chain - short_chain));
    }
    return median(times);
  }

  /// Relative, in the L2 norm, of a sample of the latest result.
  double error() const {
    const Tensor result = download(buffers_[GemmCase::result]);
    double differences = 0;
    double norm = 0;
    for (int i = 0; i < samples; ++i) {
      differences += std::pow(to_double(result.get(positions_[i])) - expected_[i], 2);
      norm += std::pow(expected_[i], 2);
    }
    return std::sqrt(differences / norm);
  }

 private:
  CUstream stream() const { return bench_.stream.get(); }

  Address reserve(size_t bytes) {
    memory_.push_back(allocate_memory(bench_.context, bytes, "the benchmark"));
    return address_of(memory_.back().get());
  }

  Elements allocate(const Buffer& buffer, unsigned seed) {
    const int64_t count = buffer.size.constant();
    const Elements elements = {reserve(byte_size(buffer.dtype, count)), count, buffer.dtype};
    bench_.instruments.fill(elements, seed, stream());
    return elements;
  }

  Address slot_for(Address pointer) {
    const Address slot = reserve(sizeof(pointer));
    copy_memory(slot, address_of(&pointer), sizeof(pointer), stream());
    wait_for(stream());
    return slot;
  }

  Tensor download(const Elements& elements) const {
    Tensor tensor = Tensor::allocate(elements.dtype, {elements.count});
    copy_memory(address_of(tensor.bytes.data()), elements.data, elements.bytes(), stream());
    wait_for(stream());
    return tensor;
  }

  Frontier add_chain(GraphRecorder& recorder, const Tactic& tactic, int links, int stamp,
                     Frontier last) const {
    last = bench_.instruments.add_eviction(recorder, address_of(bench_.filler.get()),
                                           bench_.filler_bytes, last);
    last = bench_.stopwatch.add_stamp(recorder, stamp, last);
    Addresses addresses = addresses_;
    for (int link = 0; link < links; ++link) {
      addresses.buffers[GemmCase::b] = weights_.at(link);
      last = tactic.record(recorder, {}, addresses, last);
    }
    return bench_.stopwatch.add_stamp(recorder, stamp + 1, last);
  }

  const Bench& bench_;
  std::vector<DeviceMemory> memory_;
  std::vector<Elements> buffers_;
  std::vector<Tensor> contents_;
  std::array<Address, long_chain> weights_ = {};
  Addresses addresses_;
  std::vector<int64_t> positions_;
  std::vector<double> expected_;
};

std::vector<Tactic> own_tactics(const TacticRequest& request, int count) {
  const Gemm gemm = gemm_of(request.schedule, request.region);
  const GemmSizes sizes = sizes_of(gemm, request);
  std::vector<Tactic> tactics;
  for (const GemmPlan& plan : likeliest_plans(gemm, sizes, request.gpu, count)) {
    tactics.push_back(Tactic::of(write_gemm(request, gemm, sizes, plan)));
    tactics.back().name +=
        fmt::format(", guessed {:.0f} cycles", estimate_cycles(gemm, sizes, plan, request.gpu));
  }
  return tactics;
}

/// False if a tactic is wrong.
bool report(const Bench& bench, const testing::NamedGemm& shape, std::vector<Tactic> tactics) {
  std::vector<const std::string*> sources;
  for (const Tactic& tactic : tactics)
    std::ranges::copy(tactic.sources(), std::back_inserter(sources));
  const CompileOptions options;
  KernelStore store(bench.context, options);
  store.load(sources);

  Trial trial(bench, shape.gemm);
  const Gemm gemm = gemm_of(shape.gemm.schedule, shape.gemm.region());
  const Expr operations = 2 * gemm.batches() * gemm.rows() * gemm.columns * gemm.k_size();
  bool all_right = true;
  for (Tactic& tactic : tactics) {
    try {
      tactic.link(store);
    } catch (const Error& error) {
      fmt::print(stderr, "{}, {}: {}\n", shape.name, tactic.name, error.what());
      all_right = false;
      continue;
    }
    const double microseconds = trial.microseconds(tactic);
    const double error = trial.error();
    const bool right = error <= shape.gemm.tolerance();
    all_right = all_right && right;
    fmt::print("{:<22} {:8.2f} us {:4.0f} TFLOP/s  error {:.1e} {}  {}\n", shape.name, microseconds,
               static_cast<double>(operations.constant()) / microseconds / 1e6, error,
               right ? "ok" : "WRONG", tactic.name);
    std::fflush(stdout);
  }
  return all_right;
}

bool run(const std::string& what, std::string_view filter) {
  const Bench bench;
  const Gpu& gpu = bench.context.gpu;
  const bool uses_libraries = what == "libraries";
  const auto cublaslt = uses_libraries ? open_cublaslt(bench.context) : nullptr;
  const auto cudnn = uses_libraries ? open_cudnn(bench.context) : nullptr;
  bool all_right = true;
  for (const testing::NamedGemm& shape : testing::gemm_shapes()) {
    if (shape.name.find(filter) == std::string::npos) continue;
    const GemmCase& gemm = shape.gemm;
    const Library* library =
        (std::holds_alternative<ConvTask>(gemm.region().task) ? cudnn : cublaslt).get();
    all_right &= report(bench, shape,
                        library != nullptr
                            ? library_tactics(*library, {gemm.schedule}, {}, gpu,
                                              {.workspace_limit = workspace_bytes / 2})
                            : own_tactics({gemm.schedule, gemm.region(), gpu}, std::stoi(what)));
  }
  return all_right;
}

}  // namespace
}  // namespace quench::cuda

int main(int argc, char** argv) try {
  return quench::cuda::run(argc > 1 ? argv[1] : "5", argc > 2 ? argv[2] : "") ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
