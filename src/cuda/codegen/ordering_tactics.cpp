// Scans and sorts. See kernels/ordering.cuh.

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

KernelWriter writer_for(const TacticRequest& request, const Function& operand, int lanes) {
  KernelWriter writer(request.schedule, request.region);
  writer.include("ordering.cuh");
  writer.add_member(fmt::format("using Element = {};", value_type(operand.code.back().dtype)));
  writer.add_size("rows", operand.shape[0]);
  writer.add_size("columns", operand.shape[1]);
  writer.add_function("operand", operand, 1, lanes);
  return writer;
}

KernelTactic scan_tactic(const TacticRequest& request, const ScanTask& task, int row_threads) {
  constexpr int lanes = 4;
  const int threads = row_threads > warp_size ? row_threads : 128;
  const DType dtype = task.operand.code.back().dtype;
  KernelWriter writer = writer_for(request, task.operand, lanes);
  writer.add_epilogue(request.region.body, lanes);
  Kernel kernel = writer.finish(
      fmt::format("scan_rows<{}, {}, {}, {}>(problem, {});", combiner_type(task.combine), threads,
                  row_threads, lanes, literal(identity_of(task.combine, dtype), dtype)),
      threads);
  kernel.grid[0] = ceil_div(task.operand.shape[0], threads / row_threads);
  if (row_threads > warp_size) kernel.shared_bytes = row_threads / warp_size * 8;
  return {fmt::format("scan threads={}", row_threads), {std::move(kernel)}};
}

std::vector<KernelTactic> scan_tactics(const TacticRequest& request, const ScanTask& task) {
  const int64_t rows = typical(request, task.operand.shape[0]);
  const int64_t columns = typical(request, task.operand.shape[1]);
  const bool fills_chip = rows >= int64_t{request.gpu.multiprocessors} * 16;
  const int shared = fills_chip ? warp_size : power_of_two_for(columns / 4, warp_size, 512);
  if (columns <= 16) return {scan_tactic(request, task, 1)};
  // A thread for each row is best where it is the rows that lie side by side.
  if (rows >= 256) return {scan_tactic(request, task, shared), scan_tactic(request, task, 1)};
  return {scan_tactic(request, task, shared)};
}

KernelTactic sort_tactic(const TacticRequest& request, const SortTask& task) {
  const Expr& rows = task.operand.shape[0];
  const Expr& columns = task.operand.shape[1];
  const bool is_wide =
      request.region.wide_indices || bit_width(task.operand.code.back().dtype) > 32;
  const int entry_bytes = is_wide ? 16 : 8;
  const int chunk = power_of_two_for(columns.range().max, 2 * warp_size, 2048);
  const int threads = power_of_two_for(typical(request, columns) / 2, warp_size, chunk / 2);
  const bool is_whole_row = columns.range().max <= chunk;

  const auto kernel_for = [&](std::string_view call, bool has_epilogue) {
    KernelWriter writer = writer_for(request, task.operand, 1);
    if (has_epilogue) writer.add_epilogue(request.region.body, 1);
    Kernel kernel = writer.finish(fmt::format("Sorter<{}, {}, {}, Problem>{{problem}}.{}();",
                                              task.descending, chunk, threads, call),
                                  threads);
    kernel.grid[0] = rows * max(ceil_div(columns, chunk), 1);
    return kernel;
  };
  KernelTactic tactic{"sort"};
  tactic.kernels.push_back(kernel_for(fmt::format("sort_chunk<{}>", is_whole_row), is_whole_row));
  tactic.kernels[0].shared_bytes = chunk * entry_bytes;
  if (!is_whole_row) {
    tactic.kernels.push_back(kernel_for("merge_chunks", true));
    tactic.kernels[1].grid[1] = chunk / threads;
    tactic.scratch_bytes = rows * columns * entry_bytes;
  }
  return tactic;
}

}  // namespace

std::vector<KernelTactic> ordering_tactics(const TacticRequest& request) {
  if (const auto* scan = std::get_if<ScanTask>(&request.region.task)) {
    return scan_tactics(request, *scan);
  }
  return {sort_tactic(request, std::get<SortTask>(request.region.task))};
}

}  // namespace quench::cuda
