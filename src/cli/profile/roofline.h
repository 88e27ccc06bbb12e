#pragma once

#include <quench/quench.h>

#include <map>
#include <string>

namespace quench::cli {

/// The best rates that Quench reaches on a device.
struct Roofline {
  double bytes_per_second = 0;
  std::map<std::string, double> operations_per_second;  ///< By Step::precision.

  // The least time that the step could take for each reason, or 0 if that is not known.
  double memory_milliseconds(const Step& step) const;
  double compute_milliseconds(const Step& step) const;
};

/// Times a pass over as much memory as the report's model uses, and a large matrix product in each
/// precision that it multiplies in. No table of data sheets could cover every device and quota.
Roofline measure_roofline(const Engine& engine, const Report& report);

}  // namespace quench::cli
