// Timing caches, the tuner's entries in them, and calibration caches.

#include <quench/accuracy.h>

#include "checksums.h"
#include "cuda/tune/tuning_record.h"
#include "fuzzing.h"

void quench::fuzzing::try_input(const Bytes& input) {
  const std::string raw(input.text());
  for (const std::string& file : {raw, with_checksums_mended(raw)}) {
    allowing_refusal([&] { TimingCache::deserialize(std::as_bytes(std::span(file))).serialize(); });
  }
  if (const auto record = cuda::TuningRecord::parse(raw)) record->text();
  allowing_refusal(
      [&] { calibration_cache_text(parse_calibration_cache(raw), Calibration::entropy); });
}
