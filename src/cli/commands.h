#pragma once

#include <quench/quench.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/feeds.h"
#include "cli/pictures.h"

namespace quench::cli {

/// The command line as typed. What was left out is empty.
struct Arguments {
  std::string file;  ///< A model or a plan.
  // What -o names for `build`, `run` and `profile`.
  std::string plan;
  std::string output_folder;
  std::string page;
  std::vector<std::string> inputs;
  std::vector<std::string> shapes;
  std::vector<std::string> state;
  std::optional<std::string> precision;
  std::optional<std::string> float_precision;  ///< Of what INT8 or FP8 leaves in floats.
  std::optional<double> tolerance;
  std::string samples;
  PictureOptions pictures;
  bool builds_with_samples = true;  ///< If not, they only judge the engine.
  std::optional<std::string> calibration;
  std::string calibration_cache;
  std::vector<std::string> node_precisions;
  std::optional<int> effort;
  std::optional<double> workspace_mib;
  bool compact = false;
  std::string weights;  ///< A model to refit the plan from.
  std::string device = "auto";
  std::string timing_cache;
  std::string dump;
  bool ignore_code = false;
  bool trust_code = false;
  std::optional<uint64_t> seed;
  double seconds = 1;
  bool json = false;
  bool sweep = false;
  std::vector<int64_t> batches;
  std::string against;
  std::string trace;
  std::vector<std::string> plugins;
  std::optional<int> tensorrt_release;
};

/// Loads the plan, or builds the model: for `profiles`, else for the --shape flags, else for the
/// inputs. First refuses a command that would replace one of its own files.
Engine open_engine(const Arguments& arguments, const NamedTensors& inputs = {},
                   const std::vector<Profile>& profiles = {});
/// Those of the inputs, and for the rest the first `opt` in the --shape flags.
Shapes shapes_to_use(const Engine& engine, const Arguments& arguments,
                     const NamedTensors& inputs = {});
/// The --shape flags, by the names of the model's inputs.
std::vector<Profile> profiles_for(const Model& model, const Arguments& arguments);
/// What --samples names: its arrays or, if it has none, its pictures.
std::vector<Sample> samples_for(const Model& model, const Arguments& arguments);
void check_seconds(const Arguments& arguments);

// Results go to stdout. Refusals are thrown as Error.
void build_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void inspect_command(const Arguments& arguments);
void profile_command(const Arguments& arguments);
void prefix_command(std::optional<int> tensorrt_release);
/// Whether all that the device needs is there, and works.
bool doctor_command(const Arguments& arguments);
/// Whether the engine matches the reference.
bool check_command(Arguments arguments);

}  // namespace quench::cli
