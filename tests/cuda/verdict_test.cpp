#include "cuda/verdict.h"

#include <gtest/gtest.h>

namespace quench::cuda {
namespace {

TEST(Verdict, IsReadBackAsItWasWritten) {
  const std::string text = Verdict{"wgmma 64x48", "cublaslt 41775496 fused", 90.184}.text();
  EXPECT_EQ(text, "wgmma 64x48\ncublaslt 41775496 fused\n90184\n");
  EXPECT_EQ(Verdict::parse(text).value().text(), text);
}

TEST(Verdict, MalformedTextGivesNone) {
  for (const char* text : {"", "a", "a\nb", "a\nb\n", "a\n\n1\n", "a\nb\n-1\n", "a\nb\nnan\n"}) {
    EXPECT_FALSE(Verdict::parse(text)) << text;
  }
}

}  // namespace
}  // namespace quench::cuda
