#include <gtest/gtest.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

TEST(AttentionTactics, TilesMatchTheReferenceWithKeysSplitAmongWarps) {
  expect_right_on_shim(attention_samples());
}

TEST(AttentionTactics, TilesMatchTheReferenceOnAFullChip) {
  expect_right_on_shim(attention_samples(), tiny_gpu);
}

TEST(AttentionTactics, TilesMatchTheReferenceWithSharedHeads) {
  expect_right_on_shim(shared_head_samples());
}

TEST(AttentionTactics, DecodingMatchesTheReferenceInClusters) {
  expect_right_on_shim(decoding_samples());
}

TEST(AttentionTactics, DecodingMatchesTheReferenceWithoutClusters) {
  expect_right_on_shim(decoding_samples(), turing);
}

TEST(AttentionTactics, EveryKernelFitsTheSharedMemoryOfTuring) {
  for (const Sample& sample : attention_samples()) {
    for (const cuda::KernelTactic& tactic : tactics_of(sample, turing)) {
      EXPECT_LE(tactic.kernels[0].shared_bytes, turing.shared_bytes) << tactic.name;
    }
  }
}

}  // namespace
}  // namespace quench::testing
