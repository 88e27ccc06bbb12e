#pragma once

#include <cuda.h>

/// A stand-in for libcuda.so.1, with which the host's side of the CUDA back end runs without a GPU.
/// It runs no kernel, so results are zeros. It refuses what CUDA documents as invalid.
///
///   NULL_DRIVER_ARCHITECTURE  90 by default
///   NULL_DRIVER_MEMORY        in MiB; 8192 by default
namespace null_driver {

int architecture();
int shared_bytes();
size_t memory_bytes();

/// Says on stderr that the rule was broken, since the tuner would just pass over the tactic.
CUresult refuse(const char* rule);

}  // namespace null_driver

/// For tests to ask.
extern "C" size_t null_driver_bytes_held();
extern "C" size_t null_driver_objects_held();
