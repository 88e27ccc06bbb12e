#pragma once

#include <map>
#include <string>

#include "base/tensor.h"

namespace quench::cli {

/// The arrays of a file from numpy.savez or numpy.savez_compressed, by name.
std::map<std::string, Tensor> parse_npz(const Bytes& file);

}  // namespace quench::cli
