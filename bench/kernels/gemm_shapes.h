#pragma once

#include <string>
#include <vector>

#include "gemm_cases.h"

namespace quench::testing {

struct NamedGemm {
  std::string name;
  GemmCase gemm;
};

/// GEMMs from the benchmark's models.
std::vector<NamedGemm> gemm_shapes();

}  // namespace quench::testing
