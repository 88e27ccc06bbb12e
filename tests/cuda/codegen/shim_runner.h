#pragma once

#include <string>
#include <vector>

#include "cuda/codegen/kernel.h"

namespace quench::testing {

/// A schedule to run with generated kernels on the CPU shim.
struct ShimRun {
  Schedule schedule;
  std::vector<cuda::KernelTactic> tactics;  ///< One for each region.
  std::vector<Tensor> inputs;
  std::vector<int64_t> symbols;
  std::string name;  ///< For the report of a fault.
};

/// Runs that between them use every tactic of every region, tuned for `symbols`.
std::vector<ShimRun> runs_of_every_tactic(const Schedule& schedule,
                                          const std::vector<Tensor>& inputs,
                                          const std::vector<int64_t>& symbols,
                                          const cuda::Gpu& gpu = {});

/// The outputs of each run. All kernels are compiled together, under AddressSanitizer and
/// UndefinedBehaviorSanitizer, with the files of shim/ in place of their namesakes among the
/// embedded headers; programs are cached by content. Throws Error with the report of a fault.
std::vector<std::vector<Tensor>> run_on_shim(const std::vector<ShimRun>& runs);

}  // namespace quench::testing
