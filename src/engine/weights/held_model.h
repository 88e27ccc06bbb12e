#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>

#include "base/fork.h"
#include "onnx/model.h"
#include "runtime/device.h"

namespace quench {

/// By position among the main graph's initializers. The memory is the host's or the device's.
using WeightContents = std::map<size_t, Bytes>;

/// Copies that will last: on disk for a GPU's engine, if they are large and it has room.
WeightContents keep_on_host(const WeightContents& weights, Device& device, Stream stream);

/// The model that an engine stands for, with the weights that it has now. It is needed only to save
/// the engine and to compile more of it. Thread-safe.
class HeldModel : public std::enable_shared_from_this<HeldModel> {
 public:
  HeldModel(onnx::Model model, std::shared_ptr<Device> device);

  /// With all its weights on the host. A later refit leaves it as it is.
  std::shared_ptr<const onnx::Model> get();
  Bytes weight(size_t position) const;

  /// Ends the dependence on the model's files. Not during a refit.
  void own_weights();
  /// Takes over this memory of the device. A GPU's is freed once a thread has copied it to the
  /// host, which a refit need not wait for.
  void replace(const WeightContents& weights);
  /// Ends that thread, which shares this object.
  void stop_copying();

 private:
  using Clock = std::chrono::steady_clock;

  /// Copies these from the GPU, and keeps the copies of those that are still current.
  WeightContents bring_back(const WeightContents& weights);
  void bring_back_when_idle();

  std::shared_ptr<Device> device_;
  mutable ForkSafeMutex mutex_;
  std::shared_ptr<const onnx::Model> model_;
  WeightContents on_gpu_;  ///< These are out of date in `model_`.
  Clock::time_point replaced_at_;
  std::atomic<bool> is_copying_ = false;
  std::atomic<bool> stops_ = false;
};

}  // namespace quench
