#pragma once

#include <quench/quench.h>

#include <string>
#include <vector>

/// The JSON that TensorRT's inspector and `trtexec` write.
namespace quench::tensorrt {

/// The steps of each profile in turn: in full, or only their names.
std::string layers_json(const Engine& engine, bool detailed);
std::string times_json(const std::vector<TracedRun>& runs);
std::string outputs_json(const Engine& engine, const std::vector<Array>& outputs);

/// In milliseconds, over several runs.
struct LayerTime {
  std::string name;
  double total = 0;
  double median = 0;
  double percentage = 0;
};
std::string profile_json(const std::vector<LayerTime>& layers, int runs);

}  // namespace quench::tensorrt
