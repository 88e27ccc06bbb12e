#pragma once

#include <vector>

#include "cuda/driver/graph.h"
#include "cuda/driver/memory.h"
#include "cuda/jit/kernel_store.h"

namespace quench::cuda {

/// An array in device memory.
struct Elements {
  Address data = 0;
  int64_t count = 0;
  DType dtype = DType::f32;

  size_t bytes() const { return byte_size(dtype, count); }
};

/// Sums over the elements of two arrays.
struct Comparison {
  float written = 0;      ///< How many were written in either array.
  float differences = 0;  ///< Each adds its relative difference, which is at most 1.
  float one_sided = 0;    ///< How many were written in just one.
};

/// The kernels for timing and checking other kernels.
class Instruments {
 public:
  static constexpr std::string_view source = "#include \"instruments.cuh\"\n";

  explicit Instruments(const Context& context);

  /// Floats in [-1, 1], the same in each type for one seed, and integers in [0, 128).
  void fill(const Elements& elements, unsigned seed, CUstream stream) const;
  /// Marks the elements as not written.
  static void erase(const Elements& elements, CUstream stream);
  /// Adds to the Comparison at `totals`.
  void compare(const Elements& actual, const Elements& expected, Address totals,
               CUstream stream) const;

  /// Reads memory, to push what else there is out of the L2 cache.
  Frontier add_eviction(GraphRecorder& recorder, Address data, size_t bytes,
                        const Frontier& after) const;
  /// Writes the GPU's clock, as 64 bits of nanoseconds, when `after` has finished.
  Frontier add_stamp(GraphRecorder& recorder, Address to, const Frontier& after) const;

 private:
  void launch(CUfunction function, void** parameters, CUstream stream) const;

  unsigned blocks_;
  Module module_;
  CUfunction stamp_, fill_, evict_, compare_;
};

/// Times parts of a graph by the GPU's own clock, so that no cost of the host is in the result.
class Stopwatch {
 public:
  Stopwatch(const Context& context, const Instruments& instruments, size_t stamps);

  Frontier add_stamp(GraphRecorder& recorder, size_t index, const Frontier& after) const;
  /// Launches the graph, waits, and gives the microseconds from each of the first `stamps` stamps
  /// to the next.
  std::vector<double> laps(const ExecutableGraph& graph, size_t stamps, CUstream stream) const;

 private:
  const Instruments& instruments_;
  DeviceMemory stamps_;
};

double median(std::vector<double> values);

}  // namespace quench::cuda
