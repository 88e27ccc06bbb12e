#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cuda/driver/context.h"

/// Building and launching CUDA graphs.
namespace quench::cuda {

struct KernelLaunch {
  CUfunction function = nullptr;
  void** parameters = nullptr;
  std::array<unsigned, 3> grid = {1, 1, 1};
  unsigned threads = 1;
  unsigned shared_bytes = 0;
  std::array<int, 3> cluster = {1, 1, 1};
  /// Whether every block waits for the kernels before it, so that it may be started early.
  bool waits = false;
};

struct Dependency {
  CUgraphNode node = nullptr;
  bool early = false;  ///< Whether a kernel that waits may start while this node runs.

  bool operator==(const Dependency&) const = default;
};

/// The nodes that the next piece of work must follow.
using Frontier = std::vector<Dependency>;

/// Adds the nodes of `other`, which must have finished before the next piece of work starts.
void join(Frontier& frontier, const Frontier& other);
/// The same nodes, with no early start after any of them.
Frontier finished(const Frontier& frontier);

/// Adds nodes, with any edges, to the graph that a stream is capturing, be it Quench's or the
/// caller's. Each method takes the nodes to follow and gives those that it added.
///
/// A chain of early edges is as safe as one: a kernel cannot finish before it has waited, so to
/// wait for it is to wait for all that it follows.
class GraphRecorder {
 public:
  /// Adds its nodes after `start`, and gives the last of them.
  using Recording = std::function<Frontier(GraphRecorder& recorder, const Frontier& start)>;

  /// Whatever the stream is given afterwards follows all that was recorded.
  static void record(const Context& context, CUstream capturing, const Recording& recording);

  Frontier add_kernel(const KernelLaunch& launch, const Frontier& after);
  /// Adds what `enqueue` puts on the stream.
  Frontier add_calls(const std::function<void(CUstream)>& enqueue, const Frontier& after);
  /// The same nodes. If they are one kernel, the next may start early.
  Frontier early_after(Frontier frontier) const;

  /// For one WHILE node. A kernel before that node must set it, as must one in its body.
  GraphCondition add_condition();
  /// Repeats `body` while the condition is not 0. `spare` is lent for recording it.
  Frontier add_while(GraphCondition condition, CUstream spare, const Recording& body,
                     const Frontier& after);

 private:
  GraphRecorder(const Context& context, CUstream stream)
      : context_(context), stream_(stream), early_(context.gpu.launches_early()) {}
  Frontier stream_frontier();
  void set_stream_frontier(const Frontier& frontier);

  const Context& context_;
  CUstream stream_;
  bool early_;
  CUgraph graph_ = nullptr;
};

/// `stream` is lent for the capture, and nothing runs on it.
Owned<CUgraph> capture_graph(const Context& context, CUstream stream,
                             const GraphRecorder::Recording& recording);
int node_count(CUgraph graph);

/// A graph that is ready to launch. It may be destroyed while it runs.
class ExecutableGraph {
 public:
  ExecutableGraph(const Context& context, CUstream stream,
                  const GraphRecorder::Recording& recording);

  void launch(CUstream stream) const;
  /// Gives a kernel new parameters, for the launches from now on.
  void update(CUgraphNode node, const KernelLaunch& launch);

 private:
  Owned<CUgraph> graph_;
  Owned<CUgraphExec> executable_;
};

}  // namespace quench::cuda
