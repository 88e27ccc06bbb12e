#include "runtime/loop_executor.h"

#include <algorithm>
#include <utility>

#include "base/work.h"

namespace quench {
namespace {

class HostLoopExecutor final : public LoopExecutor {
 public:
  explicit HostLoopExecutor(std::unique_ptr<Executor> body) : body_(std::move(body)) {}

  bool run(const Call& call, const Trips& trips) override {
    symbols_.assign(call.symbols.begin(), call.symbols.end());
    inputs_.assign(call.inputs.begin(), call.inputs.end());
    outputs_.assign(call.outputs.begin(), call.outputs.end());
    int64_t& trip = symbols_[trips.counter];
    bool goes_on = trips.enters == nullptr || *trips.enters != 0;
    for (; goes_on && trip < trips.end; ++trip) {
      allow_interruption();
      body_->run({symbols_, inputs_, outputs_, call.stream, call.lent_arena});
      goes_on = trips.goes_on == nullptr || *trips.goes_on != 0;
      for (const auto& [input, output, bytes] : trips.carries) {
        outputs_[output] = const_cast<void*>(std::exchange(inputs_[input], outputs_[output]));
      }
      for (const auto& [output, pitch] : trips.layers) {
        outputs_[output] = static_cast<std::byte*>(outputs_[output]) + pitch;
      }
      for (const Trips::Count& count : trips.counts) symbols_[count.symbol] += count.step;
    }
    for (const auto& [input, output, bytes] : trips.carries) {
      if (inputs_[input] == call.inputs[input]) continue;
      std::copy_n(static_cast<const std::byte*>(inputs_[input]), bytes,
                  static_cast<std::byte*>(outputs_[output]));
    }
    *trips.progress = {trip, goes_on ? 1 : 0};
    return true;
  }

  size_t memory_bytes() const override { return body_->memory_bytes(); }

 private:
  std::unique_ptr<Executor> body_;
  std::vector<int64_t> symbols_;
  std::vector<const void*> inputs_;
  std::vector<void*> outputs_;
};

}  // namespace

std::unique_ptr<LoopExecutor> Program::create_loop_executor() const { return nullptr; }

std::unique_ptr<LoopExecutor> loop_on_host(std::unique_ptr<Executor> body) {
  return std::make_unique<HostLoopExecutor>(std::move(body));
}

}  // namespace quench
