#pragma once

#include <cstdint>
#include <functional>

namespace quench {

/// The cores this process may use (affinity and cgroup quota), or QUENCH_THREADS.
int thread_count();

/// Calls `work(item, worker)` for each item in [0, count) on the shared pool, and waits.
/// `worker` is below thread_count(), and no two items of one call share it at the same time.
/// Safe to nest, to call from many threads and after fork. The first exception is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t item, int worker)>& work);

}  // namespace quench
