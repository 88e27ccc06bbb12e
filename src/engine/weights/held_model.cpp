#include "engine/weights/held_model.h"

#include <mutex>
#include <thread>
#include <utility>

#include "base/disk_copy.h"

namespace quench {
namespace {

/// Moves the first weights, about as many as are worth one file, out of `weights`.
WeightContents take_batch(WeightContents& weights) {
  constexpr size_t batch_bytes = size_t{64} << 20U;
  WeightContents batch;
  for (size_t bytes = 0; !weights.empty() && bytes < batch_bytes;) {
    bytes += weights.begin()->second.size();
    batch.insert(weights.extract(weights.begin()));
  }
  return batch;
}

bool move_to_disk(const std::vector<Bytes*>& pieces, const Device& device) {
  std::vector<Bytes> contents;
  size_t bytes = 0;
  for (const Bytes* piece : pieces) bytes += contents.emplace_back(*piece).size();
  if (device.cuda_ordinal() < 0 || bytes < worth_a_disk_copy) return false;
  const std::optional<std::vector<Bytes>> copies = copy_to_disk(contents);
  for (size_t i = 0; copies && i < pieces.size(); ++i) *pieces[i] = (*copies)[i];
  return copies.has_value();
}

std::shared_ptr<const onnx::Model> with_weights(const onnx::Model& model,
                                                const WeightContents& weights) {
  auto copy = std::make_shared<onnx::Model>(model);
  for (const auto& [position, bytes] : weights) {
    copy->graph.initializers[position].tensor.bytes = bytes;
  }
  return copy;
}

}  // namespace

WeightContents keep_on_host(const WeightContents& weights, Device& device, Stream stream) {
  WeightContents kept;
  for (WeightContents rest = weights; !rest.empty();) {
    std::vector<Bytes*> copies;
    const WeightContents batch = take_batch(rest);
    for (const auto& [position, bytes] : batch) {
      Bytes& copy = kept[position] = Bytes::allocate(bytes.size());
      device.copy(copy.mutable_data(), bytes.data(), bytes.size(), stream);
      copies.push_back(&copy);
    }
    device.synchronize(stream);
    move_to_disk(copies, device);
  }
  return kept;
}

HeldModel::HeldModel(onnx::Model model, std::shared_ptr<Device> device)
    : device_(std::move(device)), model_(std::make_shared<onnx::Model>(std::move(model))) {}

void HeldModel::stop_copying() {
  stops_ = true;
  // It should not run while the process ends. But it may need a lock that the caller has, to give
  // memory back to the caller's allocator, and a forked child does not have it at all.
  const auto end = Clock::now() + std::chrono::seconds(2);
  while (is_copying_ && Clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::shared_ptr<const onnx::Model> HeldModel::get() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const onnx::Model> model = model_;
  const WeightContents on_gpu = on_gpu_;
  lock.unlock();
  return on_gpu.empty() ? model : with_weights(*model, bring_back(on_gpu));
}

Bytes HeldModel::weight(size_t position) const {
  const std::lock_guard lock(mutex_);
  const auto found = on_gpu_.find(position);
  return found != on_gpu_.end() ? found->second : model_->graph.initializers[position].tensor.bytes;
}

void HeldModel::own_weights() {
  auto model = std::make_shared<onnx::Model>(*get());
  std::vector<Bytes*> pieces;
  onnx::for_each_tensor(*model, [&](Tensor& tensor) { pieces.push_back(&tensor.bytes); });
  if (!move_to_disk(pieces, *device_)) onnx::own_weights(*model);
  const std::lock_guard lock(mutex_);
  model_ = std::move(model);
}

void HeldModel::replace(const WeightContents& weights) {
  WeightContents superseded;  // Freeing waits for the GPU, so it comes after the lock's release.
  const std::lock_guard lock(mutex_);
  if (device_->cuda_ordinal() < 0) {
    model_ = with_weights(*model_, weights);
    return;
  }
  superseded = on_gpu_;
  for (const auto& [position, bytes] : weights) on_gpu_[position] = bytes;
  replaced_at_ = Clock::now();
  if (is_copying_.exchange(true)) return;
  try {
    std::thread(&HeldModel::bring_back_when_idle, shared_from_this()).detach();
  } catch (const std::system_error&) {
    is_copying_ = false;  // The system allows no more threads. `get` still copies them.
  }
}

WeightContents HeldModel::bring_back(const WeightContents& weights) {
  WeightContents copies = keep_on_host(weights, *device_, device_->create_stream().get());
  WeightContents current;
  const std::lock_guard lock(mutex_);
  for (const auto& [position, bytes] : weights) {
    const auto found = on_gpu_.find(position);
    if (found == on_gpu_.end() || found->second.data() != bytes.data()) continue;
    current[position] = copies.at(position);
  }
  model_ = with_weights(*model_, current);
  for (const auto& [position, bytes] : current) on_gpu_.erase(position);
  return copies;
}

void HeldModel::bring_back_when_idle() try {
  // Weights that are replaced again this soon are not worth writing out.
  constexpr std::chrono::seconds patience(1);
  while (true) {
    std::unique_lock lock(mutex_);
    is_copying_ = !on_gpu_.empty() && !stops_;
    if (!is_copying_) return;
    WeightContents waiting = Clock::now() - replaced_at_ > patience ? on_gpu_ : WeightContents();
    lock.unlock();
    if (waiting.empty()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    } else {
      bring_back(take_batch(waiting));
    }
  }
} catch (const std::exception&) {
  const std::lock_guard lock(mutex_);
  is_copying_ = false;  // The weights stay on the GPU, and `get` reports what is wrong.
}

}  // namespace quench
