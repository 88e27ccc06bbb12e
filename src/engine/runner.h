#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/compiled_model.h"
#include "engine/staging.h"

namespace quench {

/// The state behind a Context. Running at shapes seen before allocates nothing.
class Runner {
 public:
  explicit Runner(CompiledModel& model);

  const CompiledModel& model() const { return model_; }

  void set_input_shape(size_t input, const Dims& shape);
  void prefer_profile(std::optional<size_t> profile);
  void lend_arena(std::span<std::byte> arena) { lent_arena_ = arena; }
  const std::vector<Dims>& input_shapes() const { return input_shapes_; }
  const std::vector<Dims>& output_shapes();
  const Program& program();
  std::span<const int64_t> symbols();

  /// Stages the buffers, calls `action` to run on them, and copies the results back, all in the
  /// stream's order and after this runner's earlier work.
  using Action = std::function<void(Executor& executor, const Call& call)>;
  void submit(const CallerBuffers& buffers, Stream stream, const Action& action);
  /// The same from host memory, on a stream of the runner's own. Waits.
  void submit_from_host(std::span<const void* const> inputs, std::span<void* const> outputs,
                        const Action& action);

  /// Where work may still be in flight.
  std::optional<Stream> busy_stream() const { return busy_stream_; }
  /// Whether a graph of the caller's refers to this runner's memory.
  bool was_captured() const { return was_captured_; }
  size_t memory_bytes() const;

 private:
  /// Finds the variant and the output shapes, unless nothing has changed.
  void resolve();
  void check_buffers(const CallerBuffers& buffers) const;

  CompiledModel& model_;
  Device& device_;
  std::vector<Dims> input_shapes_;
  std::optional<size_t> preferred_profile_;
  std::span<std::byte> lent_arena_;

  const Variant* variant_ = nullptr;  ///< Null while the three below are stale.
  std::vector<int64_t> symbols_;
  std::vector<Dims> output_shapes_;
  std::vector<size_t> byte_sizes_;  ///< The inputs', then the outputs'.

  std::shared_ptr<void> own_stream_;
  std::unique_ptr<Event> last_run_;
  std::optional<Stream> busy_stream_;
  bool was_captured_ = false;
  std::map<const Variant*, std::unique_ptr<Executor>> executors_;
  Staging staging_;
};

}  // namespace quench
