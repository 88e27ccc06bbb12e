#pragma once

#include <quench/quench.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/peer.h"
#include "cli/profile/documents.h"

/// The commands' results, as text.
namespace quench::cli {

double percentile(const std::vector<double>& sorted, double percent);
double median_of(std::vector<double> times);

std::string inspection_text(const Engine& engine, const Report& report);

struct Measurement {
  Report report;
  Timings timings;
  size_t context_bytes = 0;
  std::optional<PeerResult> peer;
};

std::string measurement_text(const Engine& engine, const Measurement& measurement);
std::string measurement_json(const Engine& engine, const Measurement& measurement);
std::string sweep_text(const Engine& engine, const std::vector<Measurement>& measurements);
std::string sweep_json(const Engine& engine, const std::vector<Measurement>& measurements);

std::string slowest_steps_text(const Engine& engine, const ProfiledRun& run);

}  // namespace quench::cli
