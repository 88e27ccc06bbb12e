#include <gmock/gmock.h>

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

TEST(AttentionTactics, PersistentBlocksMatchTheReference) {
  for (const Sample& sample : pipelined_samples()) {
    EXPECT_THAT(tactics_of(sample, tiny_gpu),
                ::testing::Contains(::testing::Field(&cuda::KernelTactic::name,
                                                     ::testing::StartsWith("attention tma"))))
        << sample.name;
  }
  expect_right_on_shim(pipelined_samples(), {.multiprocessors = 4});
}

TEST(AttentionTactics, DecodingWritesTheCacheThatItReads) {
  for (const Sample& sample : cache_copy_samples()) {
    EXPECT_EQ(schedule_of(sample).regions.size(), 1) << to_string(schedule_of(sample));
  }
  expect_right_on_shim(cache_copy_samples());
  expect_right_on_shim({cache_copy_samples().front()}, turing);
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
