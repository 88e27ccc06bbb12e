#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <string>
#include <vector>

namespace quench::cli {

/// How another runtime did on the same model and inputs.
struct PeerResult {
  std::string name;
  std::string version;
  std::string device;
  std::vector<double> latencies;  ///< In milliseconds.
  /// The largest relative L2 distance of one of the engine's outputs from the peer's.
  double difference = 0;
};

/// Runs it in a process of its own, through the Python that QUENCH_PYTHON names or else `python3`,
/// so that Quench neither links it nor shares a thread pool with it.
PeerResult measure_onnxruntime(const std::filesystem::path& model, const Engine& engine,
                               const Feeds& feeds, double seconds);

}  // namespace quench::cli
