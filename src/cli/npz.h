#pragma once

#include <functional>
#include <map>
#include <string>

#include "base/tensor.h"

namespace quench::cli {

/// The arrays of a file from numpy.savez or numpy.savez_compressed, by name. Of several, those that
/// are not wanted are left unread and empty, so they may hold anything.
std::map<std::string, Tensor> parse_npz(
    const Bytes& file, const std::function<bool(const std::string& name)>& is_wanted = {});

}  // namespace quench::cli
