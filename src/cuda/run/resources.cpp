#include "cuda/run/resources.h"

namespace quench::cuda {

const Instruments& Resources::instruments() {
  const std::scoped_lock lock(mutex_);
  if (!instruments_) instruments_.emplace(context);
  return *instruments_;
}

}  // namespace quench::cuda
