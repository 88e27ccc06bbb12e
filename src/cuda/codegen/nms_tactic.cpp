// Non-maximum suppression. See kernels/nms.cuh.

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

// These are as in the header.
constexpr int shortlist_threads = 256;
constexpr int suppressor_threads = 1024;
constexpr int sorted_batch = 2048;
constexpr int candidate_box_bytes = 32;
constexpr int chain_head_bytes = 256 * 4;

/// How many blocks share a row to make its shortlist, or 0 if one block may as well read it all.
int64_t shortlist_parts(const TacticRequest& request, const NmsTask& task) {
  constexpr int64_t short_row = 16384;
  constexpr int64_t scores_per_part = int64_t{16} * shortlist_threads;
  constexpr int64_t most_parts = 512;
  const Expr& columns = task.scores.shape[1];
  // A part's bound is tight while it wants the best scores of no more than half of its threads.
  const int64_t fewest = divide_up(task.rule.limit, shortlist_threads / 2);
  if (columns.range().max <= short_row || fewest > most_parts ||
      typical(request, task.scores.shape[0]) >= request.gpu.multiprocessors) {
    return 0;
  }
  return std::clamp(divide_up(typical(request, columns), scores_per_part), fewest, most_parts);
}

}  // namespace

KernelTactic nms_tactic(const TacticRequest& request) {
  const auto& task = std::get<NmsTask>(request.region.task);
  const Expr& rows = task.scores.shape[0];
  const Expr& columns = task.scores.shape[1];
  const Expr& wanted = request.region.body.columns;
  const int64_t parts = shortlist_parts(request, task);
  const int entry_bytes = request.region.wide_indices ? 16 : 8;
  const int working_bytes = (sorted_batch + warp_size) * entry_bytes +
                            warp_size * (candidate_box_bytes + 8) + chain_head_bytes + 16;
  const bool keeps_in_shared =
      wanted.range().max <= (request.gpu.shared_bytes - working_bytes) / candidate_box_bytes;

  const auto new_writer = [&] {
    KernelWriter writer(request.schedule, request.region);
    writer.include("nms.cuh");
    writer.add_member("using Element = float;");
    writer.add_member(fmt::format("static constexpr long long limit = {};", task.rule.limit));
    for (const auto& [name, value] :
         {std::pair{"threshold", task.rule.threshold},
          std::pair{"box_margin", task.rule.box_margin},
          std::pair{"intersection_margin", task.rule.intersection_margin}}) {
      writer.add_member(
          fmt::format("static constexpr float {} = {};", name, literal(double{value}, DType::f32)));
    }
    writer.add_constant("parts", parts);
    writer.add_constant("kept_offset", keeps_in_shared ? working_bytes : 0);
    writer.add_size("rows", rows);
    writer.add_size("columns", columns);
    writer.add_size("classes", task.classes);
    writer.add_size("wanted", wanted);
    writer.add_function("operand", task.scores, 1, 4);
    return writer;
  };

  KernelTactic tactic{fmt::format("nms parts={}", parts)};
  if (parts > 0) {
    for (const std::string_view method : {"find_bound", "gather"}) {
      Kernel& kernel = tactic.kernels.emplace_back(new_writer().finish(
          fmt::format("Shortlister<Problem>{{problem}}.{}();", method), shortlist_threads));
      kernel.grid[0] = rows * parts;
    }
    tactic.kernels[0].shared_bytes = shortlist_threads * entry_bytes;
    tactic.scratch_bytes = rows * (columns + parts + 1) * entry_bytes;
  }

  KernelWriter writer = new_writer();
  writer.add_function("box", task.boxes, 2, 4);
  writer.add_epilogue(request.region.body, 1);
  Kernel& last = tactic.kernels.emplace_back(
      writer.finish("Suppressor<Problem>{problem}.run();", suppressor_threads));
  last.grid[0] = rows;
  last.shared_bytes = working_bytes;
  if (keeps_in_shared) {
    last.shared_bytes += static_cast<int>(wanted.range().max) * candidate_box_bytes;
  } else {
    tactic.scratch_bytes = tactic.scratch_bytes + rows * wanted * candidate_box_bytes;
  }
  return tactic;
}

}  // namespace quench::cuda
