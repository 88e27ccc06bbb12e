#pragma once

#include <quench/quench.h>

#include "base/file_uses.h"
#include "base/log.h"
#include "cli/trtexec/options.h"
#include "tensorrt/engine.h"

/// What `trtexec` prints and exports. Scripts search for these lines, so their wording is fixed.
namespace quench::trtexec {

/// Writes lines such as "[12/25/2026-06:30:00] [I] text": warnings and errors to stderr.
Log::Sink stamped_lines(bool verbose, std::string_view prefix = "");

std::string shape_text(const Dims& shape);  ///< "1x3x224x224"

// Each does as much as the options ask for.
void report_layers(const tensorrt::CudaEngine& engine, const Options& options, const Log& log);
void report_shapes(const tensorrt::CudaEngine& engine, const Options& options, const Log& log);
void report_loading(const Engine& engine, const Options& options, const Log& log);
void report_times(const std::vector<TracedRun>& runs, const Options& options, const Log& log);
void report_outputs(const Engine& engine, const std::vector<Array>& outputs, const Options& options,
                    const Log& log);
/// Refuses to overwrite one of `files`.
void report_bindings(const Engine& engine, const Feeds& feeds, const std::vector<Array>& outputs,
                     FileUses files, const Options& options, const Log& log);
void report_profile(Context& context, const Feeds& feeds, const Options& options, const Log& log);

}  // namespace quench::trtexec
