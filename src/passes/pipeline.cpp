#include "passes/pipeline.h"

namespace quench {

void optimize(Graph& graph, const PassOptions& options) {
  if (options.observe) options.observe("import", graph);
}

}  // namespace quench
