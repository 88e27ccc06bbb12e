#pragma once

#include <quench/quench.h>

#include <string>

/// The commands' results, as text.
namespace quench::cli {

double percentile(const std::vector<double>& sorted, double percent);

std::string inspection_text(const Engine& engine, const Report& report);

struct Measurement {
  Report report;
  Timings timings;
  size_t context_bytes = 0;
};

std::string measurement_text(const Engine& engine, const Measurement& measurement);
std::string measurement_json(const Engine& engine, const Measurement& measurement);

}  // namespace quench::cli
