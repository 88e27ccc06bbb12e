#include "cuda/driver/graph.h"

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/error.h"

namespace quench::cuda {
namespace {

CUDA_KERNEL_NODE_PARAMS node_parameters(const KernelLaunch& launch) {
  CUDA_KERNEL_NODE_PARAMS parameters = {};
  parameters.func = launch.function;
  parameters.gridDimX = launch.grid[0];
  parameters.gridDimY = launch.grid[1];
  parameters.gridDimZ = launch.grid[2];
  parameters.blockDimX = launch.threads;
  parameters.blockDimY = 1;
  parameters.blockDimZ = 1;
  parameters.sharedMemBytes = launch.shared_bytes;
  parameters.kernelParams = launch.parameters;
  return parameters;
}

void set_cluster(CUgraphNode node, const std::array<int, 3>& cluster) {
  CUkernelNodeAttrValue value = {};
  value.clusterDim.x = cluster[0];
  value.clusterDim.y = cluster[1];
  value.clusterDim.z = cluster[2];
  check(driver().cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value),
        "set a kernel's cluster");
}

void add_early_edge(CUgraph graph, CUgraphNode from, CUgraphNode to) {
  constexpr EdgeData edge = {.from_port = 1, .type = 1};
#if CUDA_VERSION >= 12030
  static_assert(sizeof edge == sizeof(CUgraphEdgeData) &&
                edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC &&
                edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
#endif
  check(driver().add_edges(graph, &from, &to, &edge, 1), "add an early edge");
}

std::vector<CUgraphNode> nodes_of(const Frontier& frontier) {
  std::vector<CUgraphNode> nodes;
  for (const Dependency& dependency : frontier) nodes.push_back(dependency.node);
  return nodes;
}

bool is_kernel(CUgraphNode node) {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  check(driver().cuGraphNodeGetType(node, &type), "query a graph");
  return type == CU_GRAPH_NODE_TYPE_KERNEL;
}

}  // namespace

void join(Frontier& frontier, const Frontier& other) {
  for (const Dependency& dependency : other) {
    if (std::ranges::find(frontier, dependency.node, &Dependency::node) == frontier.end()) {
      frontier.push_back({dependency.node, false});
    }
  }
}

Frontier finished(const Frontier& frontier) {
  Frontier result;
  join(result, frontier);
  return result;
}

void GraphRecorder::record(const Context& context, CUstream capturing, const Recording& recording) {
  GraphRecorder recorder(context, capturing);
  const Frontier start = recorder.stream_frontier();
  recorder.set_stream_frontier(recording(recorder, start));
}

Frontier GraphRecorder::add_kernel(const KernelLaunch& launch, const Frontier& after) {
  std::vector<CUgraphNode> early;
  std::vector<CUgraphNode> full;
  for (const Dependency& dependency : after) {
    (dependency.early && launch.waits ? early : full).push_back(dependency.node);
  }
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launch);
  CUgraphNode node = nullptr;
  check(driver().cuGraphAddKernelNode(&node, graph_, full.data(), full.size(), &parameters),
        "add a kernel to a graph");
  if (launch.cluster != std::array{1, 1, 1}) set_cluster(node, launch.cluster);
  for (CUgraphNode from : early) add_early_edge(graph_, from, node);
  return {{node, early_}};
}

Frontier GraphRecorder::add_calls(const std::function<void(CUstream)>& enqueue,
                                  const Frontier& after) {
  set_stream_frontier(after);
  enqueue(stream_);
  return early_after(stream_frontier());
}

Frontier GraphRecorder::early_after(Frontier frontier) const {
  // A kernel that knows nothing of early launch releases the next one as its blocks end.
  if (early_ && frontier.size() == 1) frontier[0].early = is_kernel(frontier[0].node);
  return frontier;
}

GraphCondition GraphRecorder::add_condition() {
  GraphCondition condition = 0;
  check(driver().create_condition(&condition, graph_, context_.handle, 0, 0),
        "add a condition to a graph");
  return condition;
}

Frontier GraphRecorder::add_while(GraphCondition condition, CUstream spare, const Recording& body,
                                  const Frontier& after) {
#if CUDA_VERSION >= 12040
  static_assert(sizeof(WhileNodeParameters) == sizeof(CUgraphNodeParams) &&
                offsetof(WhileNodeParameters, context) ==
                    offsetof(CUgraphNodeParams, conditional.ctx) &&
                WhileNodeParameters().node_type == CU_GRAPH_NODE_TYPE_CONDITIONAL &&
                WhileNodeParameters().conditional_type == CU_GRAPH_COND_TYPE_WHILE);
#endif
  const Driver& api = driver();
  const std::vector<CUgraphNode> earlier = nodes_of(after);
  WhileNodeParameters parameters = {.condition = condition, .context = context_.handle};
  CUgraphNode node = nullptr;
  check(api.add_while_node(&node, graph_, earlier.data(), earlier.size(), &parameters),
        "add a loop to a graph");
  CUgraph inner = *parameters.bodies;  // The node owns it.
  check(api.begin_capture_into(spare, inner, nullptr, nullptr, 0, CU_STREAM_CAPTURE_MODE_RELAXED),
        "begin a capture");
  try {
    record(context_, spare, body);
  } catch (...) {
    api.cuStreamEndCapture(spare, &inner);
    throw;
  }
  check(api.cuStreamEndCapture(spare, &inner), "end a capture");
  return {{node, false}};
}

Frontier GraphRecorder::stream_frontier() {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  const EdgeData* edges = nullptr;
  size_t count = 0;
  const Driver& api = driver();
  // Where edges can have data, the older call refuses to leave it out.
  check(api.has_edge_data ? api.capture_info_with_edges(stream_, &status, nullptr, &graph_, &nodes,
                                                        &edges, &count)
                          : api.capture_info(stream_, &status, nullptr, &graph_, &nodes, &count),
        "query a capture");
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    fail("an earlier call has invalidated the stream's capture. End it and capture again");
  }
  Frontier frontier;
  for (CUgraphNode node : std::span(nodes, count)) frontier.push_back({node, false});
  return frontier;
}

void GraphRecorder::set_stream_frontier(const Frontier& frontier) {
  std::vector<CUgraphNode> nodes = nodes_of(frontier);
  check(driver().update_capture(stream_, nodes.data(), nodes.size(),
                                CU_STREAM_SET_CAPTURE_DEPENDENCIES),
        "order the work of a capture");
}

Owned<CUgraph> capture_graph(const Context& context, CUstream stream,
                             const GraphRecorder::Recording& recording) {
  const Driver& api = driver();
  check(api.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
  CUgraph graph = nullptr;
  try {
    GraphRecorder::record(context, stream, recording);
  } catch (...) {
    if (api.cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) api.cuGraphDestroy(graph);
    throw;
  }
  check(api.cuStreamEndCapture(stream, &graph), "end a capture");
  return own(context, graph, api.cuGraphDestroy);
}

int node_count(CUgraph graph) {
  size_t count = 0;
  check(driver().cuGraphGetNodes(graph, nullptr, &count), "query a graph");
  return static_cast<int>(count);
}

ExecutableGraph::ExecutableGraph(const Context& context, CUstream stream,
                                 const GraphRecorder::Recording& recording)
    : graph_(capture_graph(context, stream, recording)) {
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph_.get(), 0), "instantiate a graph");
  executable_ = own(context, executable, driver().cuGraphExecDestroy);
}

void ExecutableGraph::launch(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

void ExecutableGraph::update(CUgraphNode node, const KernelLaunch& launch) {
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launch);
  check(driver().cuGraphExecKernelNodeSetParams(executable_.get(), node, &parameters),
        "update a graph");
}

}  // namespace quench::cuda
