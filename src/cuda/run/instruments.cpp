#include "cuda/run/instruments.h"

#include <algorithm>
#include <array>

#include "cuda/jit/nvrtc.h"

namespace quench::cuda {
namespace {

constexpr unsigned threads = 256;
constexpr unsigned blocks_per_multiprocessor = 8;

/// `Elements` as the kernels take it.
struct ElementsParameter {
  explicit ElementsParameter(const Elements& elements)
      : data(elements.data),
        count(elements.count),
        type(static_cast<int>(elements.dtype)),
        bytes(static_cast<int>(byte_size(elements.dtype))) {}

  Address data;
  int64_t count;
  int type;
  int bytes;
};

}  // namespace

Instruments::Instruments(const Context& context)
    : blocks_(context.gpu.multiprocessors * blocks_per_multiprocessor),
      module_(context, compile_kernel(std::string(source), context.gpu)),
      stamp_(module_.function(context.gpu, "stamp")),
      fill_(module_.function(context.gpu, "fill")),
      evict_(module_.function(context.gpu, "evict")),
      compare_(module_.function(context.gpu, "compare")) {}

void Instruments::launch(CUfunction function, void** parameters, CUstream stream) const {
  check(driver().cuLaunchKernel(function, blocks_, 1, 1, threads, 1, 1, 0, stream, parameters,
                                nullptr),
        "launch a kernel");
}

void Instruments::fill(const Elements& elements, unsigned seed, CUstream stream) const {
  ElementsParameter parameter(elements);
  launch(fill_, std::array<void*, 2>{&parameter, &seed}.data(), stream);
}

void Instruments::erase(const Elements& elements, CUstream stream) {
  set_memory(elements.data, 0xff, elements.bytes(), stream);
}

void Instruments::compare(const Elements& actual, const Elements& expected, Address totals,
                          CUstream stream) const {
  ElementsParameter first(actual);
  ElementsParameter second(expected);
  launch(compare_, std::array<void*, 3>{&first, &second, &totals}.data(), stream);
}

Frontier Instruments::add_eviction(GraphRecorder& recorder, Address data, size_t bytes,
                                   const Frontier& after) const {
  size_t vectors = bytes / 16;
  std::array<void*, 2> parameters = {&data, &vectors};
  return finished(
      recorder.add_kernel({evict_, parameters.data(), {blocks_, 1, 1}, threads}, after));
}

Frontier Instruments::add_stamp(GraphRecorder& recorder, Address to, const Frontier& after) const {
  void* parameter = &to;
  return recorder.add_kernel({.function = stamp_, .parameters = &parameter, .waits = true}, after);
}

Stopwatch::Stopwatch(const Context& context, const Instruments& instruments, size_t stamps)
    : instruments_(instruments),
      stamps_(allocate_memory(context, stamps * sizeof(int64_t), "timing")) {}

Frontier Stopwatch::add_stamp(GraphRecorder& recorder, size_t index, const Frontier& after) const {
  return instruments_.add_stamp(recorder, address_of(stamps_.get()) + index * sizeof(int64_t),
                                after);
}

std::vector<double> Stopwatch::laps(const ExecutableGraph& graph, size_t stamps,
                                    CUstream stream) const {
  graph.launch(stream);
  std::vector<int64_t> nanoseconds(stamps);
  copy_memory(address_of(nanoseconds.data()), address_of(stamps_.get()), stamps * sizeof(int64_t),
              stream);
  wait_for(stream);
  std::vector<double> microseconds;
  for (size_t i = 1; i < stamps; ++i) {
    microseconds.push_back(static_cast<double>(nanoseconds[i] - nanoseconds[i - 1]) / 1000);
  }
  return microseconds;
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace quench::cuda
