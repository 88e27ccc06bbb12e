#pragma once

#include <quench/quench.h>

#include <string>
#include <vector>

/// The JSON that `trtexec` exports.
namespace quench::trtexec {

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

}  // namespace quench::trtexec
