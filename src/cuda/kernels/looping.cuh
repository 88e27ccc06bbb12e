// The kernels that take a loop from trip to trip, by rewriting the argument block from which its
// body reads the counter and the pointers. See cuda/run/looping.cpp. The including source defines
// `word_count` and `link_count`.
#pragma once

#include "hardware.cuh"

// The driver links this in. `condition` is that of a WHILE node.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long condition, unsigned value);

// Trips::Carry, with positions in the block. Without an input it adds `bytes` to the word at
// `output`, and is a Trips::Layer or a Trips::Count.
struct Link {
  long long input;
  long long output;
  long long bytes;
};

// The next two are as in runtime/loop_executor.h.
struct Progress {
  long long next;
  long long goes_on;
};

struct Loop {
  long long counter;
  long long first;
  long long end;
  const long long* enters;
  const long long* goes_on;
  Progress* progress;
  long long links;
  Link link[link_count];
};

struct Start {
  long long arguments[word_count];
  Loop loop;
};

// A WHILE node whose body has `stride` trips goes round if that many may follow. Without a stride
// there is no node.
inline void decide(unsigned long long condition, int stride, bool goes_on, long long trips_left) {
  if (stride > 0) cudaGraphSetConditional(condition, goes_on && trips_left >= stride);
}

// All that changes with a call comes as this kernel's parameter. It leaves the loop in `kept`.
extern "C" __global__ void start(long long* block, long long* kept, unsigned long long condition,
                                 int stride, const __grid_constant__ Start given) {
  const Loop& loop = given.loop;
  const auto* words = reinterpret_cast<const long long*>(&loop);
  for (int i = threadIdx.x; i < word_count; i += blockDim.x) block[i] = given.arguments[i];
  for (int i = threadIdx.x; i < sizeof(Loop) / 8; i += blockDim.x) kept[i] = words[i];
  if (threadIdx.x > 0) return;
  const bool enters = loop.enters == nullptr || *loop.enters != 0;
  *loop.progress = {loop.first, enters};
  decide(condition, stride, enters, loop.end - loop.first);
}

// Leads to the node for the trips that one with a longer stride has left.
extern "C" __global__ void resume(long long* block, const Loop* loop, unsigned long long condition,
                                  int stride) {
  decide(condition, stride, loop->progress->goes_on, loop->end - loop->progress->next);
}

// Follows each trip, with a thread for each link. It reads what it can while the trip still runs.
// The last trip leaves the block as it is. So if data ends the loop within a stride, the rest of
// the stride only does that trip again.
extern "C" __global__ void QUENCH_KERNEL(long long* block, const Loop* loop,
                                         unsigned long long condition, int stride) {
  const bool has_link = threadIdx.x < loop->links;
  const Link link = has_link ? loop->link[threadIdx.x] : Link{-1, 0, 0};
  const long long output = block[link.output];
  const long long next_output = link.input >= 0 ? block[link.input] : output + link.bytes;
  long long* const counter = block + loop->counter;
  const long long next = *counter + 1;
  const long long trips_left = loop->end - next;
  const long long* const verdict = loop->goes_on;
  Progress* const progress = loop->progress;
  const bool is_over = !progress->goes_on;
  __syncthreads();
  wait_for_inputs();

  const bool goes_on = !is_over && (verdict == nullptr || read_global<long long>(verdict, true));
  if (goes_on && trips_left > 0) {
    if (has_link) block[link.output] = next_output;
    if (link.input >= 0) block[link.input] = output;
    if (threadIdx.x == 0) *counter = next;
  }
  if (threadIdx.x > 0) return;
  *progress = {next, goes_on};
  decide(condition, stride, goes_on, trips_left);
}

// After an odd number of trips, copies what the loop carries back to where it started.
extern "C" __global__ void settle(const long long* block, const Loop* loop) {
  if ((loop->progress->next - loop->first) % 2 == 0) return;
  const long long thread = blockIdx.x * 1LL * blockDim.x + threadIdx.x;
  const long long threads = gridDim.x * 1LL * blockDim.x;
  for (int i = 0; i < loop->links; ++i) {
    const Link link = loop->link[i];
    if (link.input < 0) continue;
    const auto* from = reinterpret_cast<const char*>(block[link.output]);
    auto* to = reinterpret_cast<char*>(block[link.input]);
    const long long whole = link.bytes / 16 * 16;
    for (long long at = thread * 16; at < whole; at += threads * 16) {
      *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
    }
    if (whole + thread < link.bytes) to[whole + thread] = from[whole + thread];
  }
}
