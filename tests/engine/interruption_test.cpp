#include "engine/build/interruption.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace quench {
namespace {

TEST(Interruption, APhaseThatReportsOnceCanStillBeCancelled) {
  int reports = 0;
  const LoadOptions options = {.progress = [&](std::string_view phase, int done, int total) {
    EXPECT_EQ(std::tuple(phase, done, total), std::tuple("endless", 1, 2));
    if (++reports == 2) throw std::domain_error("enough");
  }};
  const auto endless = [](const LoadOptions& heard) -> int {
    heard.progress("endless", 1, 2);
    while (true) count_work(1);
  };
  EXPECT_THROW(interruptibly(options, endless), std::domain_error);
}

}  // namespace
}  // namespace quench
