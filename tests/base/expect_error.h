#pragma once

#include <gmock/gmock.h>
#include <quench/types.h>

/// Expects `statement` to throw an Error whose message contains `text`.
#define EXPECT_ERROR(statement, text) \
  EXPECT_THAT([&] { statement; }, testing::ThrowsMessage<quench::Error>(testing::HasSubstr(text)))
