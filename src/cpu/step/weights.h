#pragma once

#include <functional>
#include <map>
#include <memory>

#include "base/bytes.h"
#include "base/fork.h"
#include "base/hash.h"

namespace quench::cpu {

using Weight = std::shared_ptr<const Bytes>;

/// Lets programs share equal weights. It keeps none alive.
class WeightStore {
 public:
  /// A program that ends before its schedule's constants do need not have copies of them.
  explicit WeightStore(bool borrows = false) : borrows_(borrows) {}

  bool borrows() const { return borrows_; }
  /// The weight with this key, from `make` if no program holds it.
  Weight share(const Digest& key, const std::function<Bytes()>& make);

 private:
  bool borrows_;
  ForkSafeMutex mutex_;
  std::map<Digest, std::weak_ptr<const Bytes>> weights_;
  size_t next_sweep_ = 0;
};

}  // namespace quench::cpu
