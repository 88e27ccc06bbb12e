// The first node of every graph. It writes a call's sizes and pointers, which come as its own
// parameter, to where the other kernels read them. The including source defines `word_count`.
#pragma once

struct Words {
  long long values[word_count];
};

extern "C" __global__ void QUENCH_KERNEL(long long* block, const __grid_constant__ Words words) {
  for (int i = threadIdx.x; i < word_count; i += blockDim.x) block[i] = words.values[i];
}
