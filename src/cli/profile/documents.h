#pragma once

#include <quench/quench.h>

#include <string>
#include <vector>

#include "cli/profile/roofline.h"

/// A profile, in the forms that `quench profile` writes.
namespace quench::cli {

struct ProfiledRun {
  std::string title;
  Report report;  ///< With each step's time.
  Roofline roofline;
  double latency_ms = 0;  ///< Of the whole run, with its steps not timed.
};

/// When each step starts, in milliseconds: once its lane is free and those it waits for are done.
std::vector<double> start_times(const std::vector<Step>& steps);

std::string profile_json(const Engine& engine, const ProfiledRun& run);
/// One HTML file that needs no other.
std::string profile_page(const Engine& engine, const ProfiledRun& run);
/// In the Trace Event format, which Perfetto opens.
std::string profile_trace(const Engine& engine, const ProfiledRun& run);

}  // namespace quench::cli
