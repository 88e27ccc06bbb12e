#pragma once

#include <quench/quench.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/bytes.h"

namespace quench::fuzzing {

/// An Error is the right answer to a bad file. Any other exception ends the process.
template <typename Work>
void allowing_refusal(const Work& work) {
  try {
    work();
  } catch (const Error&) {
    return;
  }
}

inline BuildOptions on_cpu() {
  BuildOptions options;
  options.device = "cpu";
  options.cache_folder = "";
  options.log = [](Severity /*severity*/, std::string_view /*message*/) {};
  return options;
}

/// Each target defines it.
void try_input(const Bytes& input);

}  // namespace quench::fuzzing

// Each program has one source, so this is defined once.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  quench::fuzzing::try_input(quench::Bytes::copy_of(data, size));
  return 0;
}
