#include "passes/pipeline.h"

#include <array>

#include "passes/passes.h"

namespace quench {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Graph&, const PassOptions&);
};

constexpr std::array pipeline = {
    Pass{"recognise-attention", passes::recognise_attention},
    Pass{"multiply-codes", passes::multiply_codes},
    Pass{"recut-windows", passes::recut_windows},
    Pass{"normalise-products", passes::normalise_products},
    Pass{"choose-layouts", passes::choose_layouts},
    Pass{"simplify", passes::simplify},
    Pass{"multiply-before-resampling", passes::multiply_before_resampling},
    Pass{"merge-linear-layers", passes::merge_linear_layers},
    Pass{"merge-siblings", passes::merge_siblings},
    Pass{"merge-summands", passes::merge_summands},
    Pass{"defer-norms", passes::defer_norms},
    Pass{"pair-gates", passes::pair_gates},
    Pass{"split-reductions", passes::split_reductions},
    Pass{"pad-channels", passes::pad_channels},
    Pass{"merge-padded-siblings", passes::merge_siblings},
    Pass{"pair-rotations", passes::pair_rotations},
    Pass{"pack-weights", passes::pack_weights},
    Pass{"fold-constants", passes::fold_constants},
    Pass{"rescale-small-weights", passes::rescale_small_weights},
    Pass{"recognise-bands", passes::recognise_bands},
    Pass{"expand-depthwise", passes::expand_depthwise},
    Pass{"tabulate-distances", passes::tabulate_distances},
    Pass{"prepare-attention-operands", passes::prepare_attention_operands},
};

}  // namespace

void optimize(Graph& graph, const PassOptions& options) {
  for (const Pass& pass : pipeline) {
    pass.run(graph, options);
    if (options.observe) options.observe(pass.name, graph);
  }
}

}  // namespace quench
