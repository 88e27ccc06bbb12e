#include <algorithm>
#include <atomic>
#include <deque>
#include <list>
#include <span>
#include <string_view>
#include <vector>

#include "null_driver.h"

using namespace null_driver;

namespace {

std::atomic<size_t> objects_held;
std::atomic<int> graph_launches;

struct Counted {
  Counted() { ++objects_held; }
  Counted(const Counted& /*other*/) : Counted() {}
  ~Counted() { --objects_held; }
};

}  // namespace

struct CUmod_st : Counted {};

struct CUfunc_st {
  bool is_stamp;
};

struct CUgraphNode_st {
  CUgraph graph;
  CUDA_KERNEL_NODE_PARAMS launch;
  int64_t* stamp;  ///< Where the tuner's stopwatch expects the time, if this is its kernel.
};

struct CUgraph_st : Counted {
  std::deque<CUgraphNode_st> nodes;
  std::list<CUgraph_st> bodies;  ///< Of its WHILE nodes.
  CUgraph newest_body = nullptr;
  size_t conditions = 0;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st : Counted {
  CUgraph capture = nullptr;
  std::vector<CUgraphNode> frontier;
};

namespace {

CUresult check_launch(const CUDA_KERNEL_NODE_PARAMS& launch) {
  const unsigned threads = launch.blockDimX * launch.blockDimY * launch.blockDimZ;
  if (launch.func == nullptr) return refuse("a launch needs a kernel");
  if (threads == 0 || threads > 1024) return refuse("a block has 1 to 1024 threads");
  if (std::min({launch.gridDimX, launch.gridDimY, launch.gridDimZ}) == 0 ||
      std::max(launch.gridDimY, launch.gridDimZ) > 65535) {
    return refuse("a grid's size");
  }
  return launch.sharedMemBytes > shared_bytes() ? refuse("too much shared memory") : CUDA_SUCCESS;
}

bool is_capturing(CUstream stream) {
  return stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD &&
         stream->capture != nullptr;
}

}  // namespace

size_t null_driver_objects_held() { return objects_held; }
int null_driver_graph_launches() { return graph_launches; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const CUresult result = check_image(image); result != CUDA_SUCCESS) return result;
  *module = new CUmod_st;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  delete hmod;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule /*hmod*/, const char* name) {
  static CUfunc_st stamp{true};
  static CUfunc_st other{false};
  *hfunc = std::string_view(name) == "stamp" ? &stamp : &other;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* pi, CUfunction_attribute /*attrib*/, CUfunction /*hfunc*/) {
  *pi = 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction /*hfunc*/, CUfunction_attribute /*attrib*/, int /*value*/) {
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream /*hStream*/, void** /*kernelParams*/,
                        void** /*extra*/) {
  return check_launch(
      {f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes});
}

CUresult cuStreamCreate(CUstream* phStream, unsigned /*Flags*/) {
  *phStream = new CUstream_st;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  delete hStream;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return is_capturing(hStream) ? refuse("a capturing stream cannot be waited for") : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream /*hStream*/, CUevent /*hEvent*/, unsigned /*Flags*/) {
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode /*mode*/) {
  if (is_capturing(hStream)) return refuse("the stream is capturing already");
  hStream->capture = new CUgraph_st;
  hStream->frontier.clear();
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph,
                                     const CUgraphNode* /*dependencies*/,
                                     const CUgraphEdgeData* /*dependencyData*/,
                                     size_t /*numDependencies*/, CUstreamCaptureMode /*mode*/) {
  if (is_capturing(hStream)) return refuse("the stream is capturing already");
  hStream->capture = hGraph;
  hStream->frontier.clear();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  if (!is_capturing(hStream)) return refuse("the stream is not capturing");
  *phGraph = hStream->capture;
  hStream->capture = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  *captureStatus =
      is_capturing(hStream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult capture_info(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**,
                      size_t*) EXPORTED_AS(cuStreamGetCaptureInfo_v2);
CUresult capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* /*id*/,
                      CUgraph* graph, const CUgraphNode** nodes, size_t* count) {
  *graph = stream->capture;
  *nodes = stream->frontier.data();
  *count = stream->frontier.size();
  return cuStreamIsCapturing(stream, status);
}

CUresult capture_info(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**,
                      const void**, size_t*) EXPORTED_AS(cuStreamGetCaptureInfo_v3);
CUresult capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                      CUgraph* graph, const CUgraphNode** nodes, const void** /*edges*/,
                      size_t* count) {
  if (version() < 12030) return refuse("edges have data from CUDA 12.3 on");
  return capture_info(stream, status, id, graph, nodes, count);
}

CUresult update_capture(CUstream, CUgraphNode*, size_t, unsigned)
    EXPORTED_AS(cuStreamUpdateCaptureDependencies);
CUresult update_capture(CUstream stream, CUgraphNode* nodes, size_t count, unsigned /*flags*/) {
  stream->frontier.assign(nodes, nodes + count);
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* phGraphNode, CUgraph hGraph,
                              const CUgraphNode* dependencies, size_t numDependencies,
                              const CUDA_KERNEL_NODE_PARAMS* nodeParams) {
  if (const CUresult result = check_launch(*nodeParams); result != CUDA_SUCCESS) return result;
  const std::span earlier(dependencies, numDependencies);
  for (CUgraphNode node : earlier) {
    if (node->graph != hGraph) return refuse("a dependency is in another graph");
    if (std::ranges::count(earlier, node) > 1) return refuse("a dependency is repeated");
  }
  int64_t* stamp =
      nodeParams->func->is_stamp ? *static_cast<int64_t**>(*nodeParams->kernelParams) : nullptr;
  hGraph->nodes.push_back({hGraph, *nodeParams, stamp});
  *phGraphNode = &hGraph->nodes.back();
  return CUDA_SUCCESS;
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* pHandle_out, CUgraph hGraph,
                                        CUcontext /*ctx*/, unsigned /*defaultLaunchValue*/,
                                        unsigned /*flags*/) {
  if (version() < 12040) return refuse("conditions need CUDA 12.4");
  *pHandle_out = ++hGraph->conditions;
  return CUDA_SUCCESS;
}

CUresult add_node(CUgraphNode*, CUgraph, const CUgraphNode*, size_t, CUgraphNodeParams*)
    EXPORTED_AS(cuGraphAddNode);
CUresult add_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* /*earlier*/,
                  size_t /*count*/, CUgraphNodeParams* parameters) {
  CUDA_CONDITIONAL_NODE_PARAMS& loop = parameters->conditional;
  if (parameters->type != CU_GRAPH_NODE_TYPE_CONDITIONAL || loop.type != CU_GRAPH_COND_TYPE_WHILE ||
      loop.size != 1 || loop.handle != graph->bodies.size() + 1) {
    return refuse("a WHILE node has one body, and a condition of its own");
  }
  graph->newest_body = &graph->bodies.emplace_back();
  loop.phGraph_out = &graph->newest_body;
  *node = &graph->nodes.emplace_back(CUgraphNode_st{graph, {}, nullptr});
  return CUDA_SUCCESS;
}

CUresult add_edges(CUgraph, const CUgraphNode*, const CUgraphNode*, const void*, size_t)
    EXPORTED_AS(cuGraphAddDependencies_v2);
CUresult add_edges(CUgraph /*graph*/, const CUgraphNode* /*from*/, const CUgraphNode* /*to*/,
                   const void* /*edges*/, size_t /*count*/) {
  if (version() < 12030) return refuse("edges have data from CUDA 12.3 on");
  return architecture() < 90 ? refuse("early edges need Hopper") : CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode hNode, CUkernelNodeAttrID /*attr*/,
                                       const CUkernelNodeAttrValue* value) {
  if (architecture() < 90) return refuse("clusters need Hopper");
  const auto [x, y, z] = value->clusterDim;
  const CUDA_KERNEL_NODE_PARAMS& launch = hNode->launch;
  const bool divides = launch.gridDimX % x + launch.gridDimY % y + launch.gridDimZ % z == 0;
  return divides && x * y * z <= 16 ? CUDA_SUCCESS : refuse("a cluster's size");
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode* /*nodes*/, size_t* numNodes) {
  *numNodes = hGraph->nodes.size();
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode /*hNode*/, CUgraphNodeType* type) {
  *type = CU_GRAPH_NODE_TYPE_KERNEL;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  delete hGraph;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph,
                                     unsigned long long /*flags*/) {
  if (hGraph->conditions != hGraph->bodies.size()) return refuse("a condition has no node");
  *phGraphExec = new CUgraphExec_st{*hGraph};
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  delete hGraphExec;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec /*hGraphExec*/, CUgraphNode /*hNode*/,
                                        const CUDA_KERNEL_NODE_PARAMS* nodeParams) {
  return check_launch(*nodeParams);
}

/// Every kernel seems to take two microseconds.
CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream /*hStream*/) {
  ++graph_launches;
  int64_t nanoseconds = 0;
  for (const CUgraphNode_st& node : hGraphExec->nodes) {
    nanoseconds += 2000;
    if (node.stamp != nullptr) *node.stamp = nanoseconds;
  }
  return CUDA_SUCCESS;
}
