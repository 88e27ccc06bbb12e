#include "cuda/tune/tuning_record.h"

#include <gtest/gtest.h>

namespace quench::cuda {
namespace {

TEST(TuningRecord, IsReadBackAsItWasWritten) {
  const std::string text = TuningRecord{"wgmma 64x48", "cublaslt 41775496 fused", 90.184}.text();
  EXPECT_EQ(text, "wgmma 64x48\ncublaslt 41775496 fused\n90184\n");
  EXPECT_EQ(TuningRecord::parse(text).value().text(), text);
  EXPECT_EQ(TuningRecord::parse(TuningRecord{"a", "b", 1, 35}.text()).value().lead, 35);
}

TEST(TuningRecord, MalformedTextGivesNone) {
  for (const char* text : {"", "a", "a\nb", "a\nb\n", "a\n\n1\n", "a\nb\n-1\n", "a\nb\nnan\n"}) {
    EXPECT_FALSE(TuningRecord::parse(text)) << text;
  }
}

}  // namespace
}  // namespace quench::cuda
