#pragma once

#include <quench/quench.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Judging an engine's results, and calibrating it for INT8 or FP8.
namespace quench {

#pragma GCC visibility push(default)

/// Seeded inputs at Engine::complete_shapes(shapes): floats from -1 to 1, and otherwise ones.
Feeds generate_feeds(const Engine& engine, const Shapes& shapes = {});

/// Why an engine's results are off.
struct Fault {
  enum class Kind : std::uint8_t {
    overflow,  ///< A value outgrows half precision.
    drift,     ///< Rounding adds up, or is magnified.
    wrong,     ///< Precision does not explain it.
  };
  Kind kind = Kind::drift;
  std::string node;  ///< The first ONNX node that is to blame, by name or else first output.
  std::string op_type;
  std::string tensor;  ///< Its first output,
  double low = 0;      ///< and the range of that one's finite values in the reference.
  double high = 0;
  std::string explanation;
  std::string remedy;
};

struct CheckReport {
  struct Output {
    std::string name;
    /// Relative L2, on the worst sample. Infinite for a NaN or an infinity of the engine's own.
    /// Where a near-tie made the engine select otherwise, as in a TopK, the reference follows it.
    double error = 0;
    double elementwise_error = 0;  ///< The same, with no allowance for near-ties.
  };
  std::vector<Output> outputs;
  double tolerance = 0;
  std::optional<Fault> fault;  ///< Set if an error is above the tolerance.
  /// What to doubt whatever the errors are, such as a calibration on generated inputs.
  std::vector<std::string> warnings;
};

struct CheckOptions : LoadOptions {
  /// By default the engine's own, or else what its precision should achieve.
  std::optional<double> tolerance;
  std::vector<Sample> samples;  ///< Generated, if there are none.
};

/// Runs the engine beside the reference: its model on the CPU, in float32 and unoptimised. The
/// search for a fault builds several more engines on the engine's own device.
CheckReport check(const Engine& engine, const CheckOptions& options = {});
std::string to_json(const CheckReport& report);
std::string_view to_string(Fault::Kind kind);

/// Finds BuildOptions::scales from samples that need not all be in memory at once.
class Calibrator {
 public:
  /// Runs where `options` say, at float precision. The scales are for INT8 unless they say fp8.
  Calibrator(const Model& model, const BuildOptions& options);

  /// Has the model's inputs.
  const Engine& engine() const;
  void add(const Feeds& feeds);
  /// From the device's memory, with a shape for each input. It is read before this returns.
  void add(Span<const void* const> inputs, const std::vector<Dims>& shapes);
  /// Unless the effort is 0, leaves out the few tensors whose rounding harms the outputs most.
  Scales scales(Calibration method) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Whether the model has quantization nodes of its own, and so needs no calibration.
bool is_quantized(const Model& model);

Calibration parse_calibration(std::string_view name);  ///< "least-error", "entropy" or "min-max"

// TensorRT's calibration cache.
Scales parse_calibration_cache(std::string_view text);
std::string calibration_cache_text(const Scales& scales, Calibration method);

#pragma GCC visibility pop

}  // namespace quench
