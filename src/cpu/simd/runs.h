#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

/// Moves elements of 1, 2, 4 or 8 bytes, however aligned, without looking at them.
namespace quench::cpu {

/// Evenly spaced runs of a buffer. Their lanes follow one another.
struct Runs {
  const int64_t* starts = nullptr;
  int64_t count = 0;
  int64_t length = 1;
  int64_t stride = 1;
  /// Optional. Where it is 0, memory is not touched and the lane reads as 0.
  const uint8_t* mask = nullptr;
  bool mask_per_lane = false;  ///< Rather than one flag for each run.
  /// Optional, and only for reading: where each lane of a run is, in place of the stride.
  const int64_t* offsets = nullptr;
};

void read_runs(int width, const Runs& runs, const std::byte* memory, std::byte* lanes);
void write_runs(int width, const Runs& runs, std::byte* memory, const std::byte* lanes);

/// An axis of the result of a broadcast, which the source either has or lacks.
struct BroadcastAxis {
  int64_t extent;
  bool repeats;
};

/// Both arrays are dense, the axes run from the outermost, and there is at least one.
void broadcast(int width, std::span<const BroadcastAxis> axes, const std::byte* from,
               std::byte* to);

}  // namespace quench::cpu
