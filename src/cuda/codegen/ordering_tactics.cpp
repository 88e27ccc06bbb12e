// Scans and sorts. See kernels/scans.cuh and kernels/sorts.cuh.

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int most_sort_threads = 1024;

KernelWriter ordering_writer(const TacticRequest& request, const Function& operand,
                             int vector_width) {
  KernelWriter writer(request.schedule, request.region);
  writer.add_member(fmt::format("using Element = {};", value_type(operand.code.back().dtype)));
  writer.add_size("rows", operand.shape[0]);
  writer.add_size("columns", operand.shape[1]);
  writer.add_function("operand", operand, 1, vector_width);
  return writer;
}

KernelTactic scan_tactic(const TacticRequest& request, const ScanTask& task, int row_threads) {
  constexpr int vector_width = 4;
  const int threads = row_threads > warp_size ? row_threads : 128;
  const DType dtype = task.operand.code.back().dtype;
  KernelWriter writer = ordering_writer(request, task.operand, vector_width);
  writer.include("scans.cuh");
  writer.add_epilogue(request.region.body, vector_width);
  Kernel kernel = writer.finish(
      fmt::format("scan_rows<{}, {}, {}, {}>(problem, {});", combiner_type(task.combine), threads,
                  row_threads, vector_width, literal(identity_of(task.combine, dtype), dtype)),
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
  // A thread for each row is best where the rows are contiguous in memory.
  if (rows >= 256) return {scan_tactic(request, task, shared), scan_tactic(request, task, 1)};
  return {scan_tactic(request, task, shared)};
}

int entry_bytes_for(const TacticRequest& request, const SortTask& task) {
  return request.region.wide_indices || bit_width(task.operand.code.back().dtype) > 32 ? 16 : 8;
}

Kernel sort_kernel(const TacticRequest& request, const SortTask& task, const std::string& call,
                   int threads, bool has_epilogue) {
  KernelWriter writer = ordering_writer(request, task.operand, 1);
  writer.include("sorts.cuh");
  writer.add_size("wanted", request.region.body.columns);
  if (has_epilogue) writer.add_epilogue(request.region.body, 1);
  return writer.finish(call, threads);
}

KernelTactic sort_tactic(const TacticRequest& request, const SortTask& task) {
  const Expr& rows = task.operand.shape[0];
  const Expr& columns = task.operand.shape[1];
  const int entry_bytes = entry_bytes_for(request, task);
  const int chunk = power_of_two_for(columns.range().max, 2 * warp_size, 2048);
  const int threads = power_of_two_for(typical(request, columns) / 2, warp_size, chunk / 2);
  const bool is_whole_row = columns.range().max <= chunk;

  const auto kernel_for = [&](std::string_view method, bool has_epilogue) {
    const std::string call = fmt::format("Sorter<{}, {}, {}, Problem>{{problem}}.{}();",
                                         task.descending, chunk, threads, method);
    Kernel kernel = sort_kernel(request, task, call, threads, has_epilogue);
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

KernelTactic select_tactic(const TacticRequest& request, const SortTask& task) {
  const Expr& rows = task.operand.shape[0];
  const Expr& wanted = request.region.body.columns;
  const int64_t columns = typical(request, task.operand.shape[1]);
  const int64_t most_wanted = wanted.range().max;
  const int entry_bytes = entry_bytes_for(request, task);
  const int64_t spare_blocks = divide_up(request.gpu.multiprocessors, typical(request, rows));
  // The more threads there are for each wanted entry, the tighter the first threshold.
  const int threads =
      power_of_two_for(std::max(most_wanted * 3 / 2, std::min<int64_t>(columns / 16, 256)),
                       warp_size, most_sort_threads);
  const int per_thread =
      power_of_two_for(divide_up(columns, threads), 1, std::min(32768 / entry_bytes / threads, 16));
  const int chunk = per_thread * threads;
  // Merging the parts costs about as much as one more chunk.
  const int64_t chunks = divide_up(columns, chunk);
  const int64_t parts = chunks > 3 ? std::min({chunks, spare_blocks, int64_t{32}}) : 1;

  const auto kernel_for = [&](std::string_view method, int64_t blocks, bool has_epilogue) {
    const std::string call = fmt::format("TopK<{}, {}, {}, {}, Problem>{{problem}}.{}();",
                                         task.descending, per_thread, threads, parts, method);
    Kernel kernel = sort_kernel(request, task, call, threads, has_epilogue);
    kernel.grid[0] = rows * blocks;
    kernel.shared_bytes = static_cast<int>(1 + most_wanted + chunk) * entry_bytes;
    return kernel;
  };
  KernelTactic tactic{fmt::format("select threads={}x{} parts={}", threads, per_thread, parts),
                      {kernel_for("select_part", parts, parts == 1)}};
  if (parts > 1) {
    tactic.kernels.push_back(kernel_for("merge_parts", 1, true));
    tactic.scratch_bytes = rows * parts * wanted * entry_bytes;
  }
  return tactic;
}

bool wants_few(const TacticRequest& request, const SortTask& task) {
  const Expr& wanted = request.region.body.columns;
  const int64_t columns = typical(request, task.operand.shape[1]);
  return wanted.range().max <= most_sort_threads && columns > 4 * warp_size &&
         columns >= 4 * typical(request, wanted);
}

}  // namespace

std::vector<KernelTactic> ordering_tactics(const TacticRequest& request) {
  if (const auto* scan = std::get_if<ScanTask>(&request.region.task)) {
    return scan_tactics(request, *scan);
  }
  const auto& sort = std::get<SortTask>(request.region.task);
  return {wants_few(request, sort) ? select_tactic(request, sort) : sort_tactic(request, sort)};
}

}  // namespace quench::cuda
