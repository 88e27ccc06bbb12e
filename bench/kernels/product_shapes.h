#pragma once

#include <string>
#include <vector>

#include "product_cases.h"

namespace quench::testing {

struct NamedProduct {
  std::string name;
  ProductCase product;
};

/// Products from the benchmark's models.
std::vector<NamedProduct> product_shapes();

}  // namespace quench::testing
