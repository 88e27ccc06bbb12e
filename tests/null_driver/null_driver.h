#pragma once

#include <cuda.h>

/// A stand-in for libcuda.so.1, with which the host's side of the CUDA back end runs without a GPU.
/// It runs no kernel, so results are zeros. It refuses what CUDA documents as invalid.
///
///   NULL_DRIVER_ARCHITECTURE  90 by default
///   NULL_DRIVER_MEMORY        in MiB; 8192 by default
///   NULL_DRIVER_VERSION       of CUDA, as 12020; 13000 by default
///   NULL_DRIVER_NAME          the GPU's
///   NULL_DRIVER_INTEGRATED    1 for a GPU that shares the host's memory
///   NULL_DRIVER_INIT          the error code that cuInit gives
namespace null_driver {

int version();
int architecture();
int shared_bytes();
size_t memory_bytes();

/// Says on stderr that the rule was broken, since the tuner would just pass over the tactic.
CUresult refuse(const char* rule);

/// Whether this driver and GPU could load that cubin or PTX.
CUresult check_image(const void* image);

}  // namespace null_driver

/// Exports a function under exactly this name, whatever the header's macros make of it.
#define EXPORTED_AS(name) __asm__(#name)

/// For tests to ask.
extern "C" size_t null_driver_bytes_held();
extern "C" size_t null_driver_objects_held();
extern "C" int null_driver_graph_launches();
