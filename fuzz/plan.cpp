// A plan, from reading to a compiled engine.

#include "checksums.h"
#include "fuzzing.h"

void quench::fuzzing::try_input(const Bytes& input) {
  const std::string raw(input.text());
  for (const std::string& file : {raw, with_checksums_mended(raw)}) {
    allowing_refusal([&] { Engine::deserialize(std::as_bytes(std::span(file)), on_cpu()); });
  }
}
