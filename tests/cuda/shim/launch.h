#pragma once

#include <span>
#include <string>
#include <vector>

#include "shim.h"

namespace shim {

struct Launch {
  std::string name;
  Entry kernel = nullptr;
  std::vector<void*> arguments;
  Dim3 grid;
  Dim3 cluster;
  unsigned threads = 0;
  size_t shared_bytes = 0;
  std::vector<std::span<char>> activations;  ///< Out of bounds before wait_for_inputs().
};

void run(Launch& launch);

/// A program reads a job from its standard input: 64-bit words, each command followed by its
/// operands. Text and contents are a length and that many bytes.
enum class Command : long long {
  reset,    ///< Symbols: count, values. Frees the buffers.
  buffer,   ///< Size, whether it is constant, contents (none, or all). They count up from 0.
  launch,   ///< Name, kernel, grid, cluster, threads, shared bytes, count, arguments.
  respond,  ///< A buffer, whose bytes go to the standard output.
};

/// Each is followed by a buffer; a tensor map also by an offset in bytes and a TensorMap. One of
/// the address space is followed by a TensorMap alone. An early slot may be read before waiting.
enum class Argument : long long {
  pointer,
  slot,
  early_slot,
  tensor_map,
  address_space_map,
  by_value
};

}  // namespace shim
