#include "cuda/driver/context.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace quench::cuda {
namespace {

constexpr int oldest_architecture = 75;

int gpu_count() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, ordinal), "find the GPU");
  return device;
}

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device), "query the GPU");
  return value;
}

int architecture_of(CUdevice device) {
  return attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
         attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

std::optional<int> first_supported_gpu() {
  for (int ordinal = 0; ordinal < gpu_count(); ++ordinal) {
    if (architecture_of(device_at(ordinal)) >= oldest_architecture) return ordinal;
  }
  return std::nullopt;
}

std::optional<int> gpu_of_current_context() {
  CUcontext current = nullptr;
  CUdevice device = 0;
  // Asking for the device of no context is an error, which compute-sanitizer reports.
  if (driver().cuCtxGetCurrent(&current) != CUDA_SUCCESS || current == nullptr) return std::nullopt;
  if (driver().cuCtxGetDevice(&device) != CUDA_SUCCESS) return std::nullopt;
  for (int ordinal = 0; ordinal < gpu_count(); ++ordinal) {
    if (device_at(ordinal) == device) return ordinal;
  }
  return std::nullopt;
}

/// The small Turing chips run mma.sync, slowly, on their FP16 units. Only the name tells.
bool lacks_tensor_cores(int architecture, std::string_view name) {
  constexpr std::array models = {"GTX 16", " MX",    " T400",  " T500", " T550",
                                 " T600",  " T1000", " T1200", " T2000"};
  return architecture == 75 && std::ranges::any_of(models, [&](const char* model) {
           return name.find(model) != std::string_view::npos;
         });
}

Context facts_of(int ordinal) {
  const CUdevice device = device_at(ordinal);
  std::array<char, 256> name = {};
  check(driver().cuDeviceGetName(name.data(), name.size(), device), "query the GPU");
  Context context;
  context.ordinal = ordinal;
  context.name = name.data();
  context.gpu.architecture = architecture_of(device);
  context.gpu.multiprocessors = attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  context.gpu.shared_bytes =
      attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  context.gpu.has_tensor_cores = !lacks_tensor_cores(context.gpu.architecture, context.name);
  context.gpu.has_early_edges = driver().has_edge_data;
  check(driver().cuDeviceTotalMem(&context.memory_bytes, device), "query the GPU");
  context.l2_bytes = attribute_of(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  context.gpu.l2_bytes = static_cast<int64_t>(context.l2_bytes);
  // The clock is in kilohertz, and each tick moves two bits on each line of the bus.
  context.gpu.memory_bytes_per_microsecond =
      attribute_of(device, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 4e3 *
      attribute_of(device, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  context.maps_memory =
      attribute_of(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  context.is_integrated = attribute_of(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
  return context;
}

/// Zero if nothing is allocated there. Needs no current context.
std::optional<unsigned long long> allocation_id(CUdeviceptr memory) {
  unsigned long long id = 0;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  void* answer = &id;
  const CUresult result = driver().cuPointerGetAttributes(1, &attribute, &answer, memory);
  return result == CUDA_SUCCESS ? std::optional(id) : std::nullopt;
}

}  // namespace

Lifeline::Lifeline(CUcontext context) : context_(context) {
  const ContextScope scope(context, std::nothrow);
  if (driver().cuMemAlloc(&memory_, 1) == CUDA_SUCCESS) id_ = allocation_id(memory_);
}

Lifeline::~Lifeline() {
  if (id_) if_alive([&] { driver().cuMemFree(memory_); });
}

void Lifeline::if_alive(const std::function<void()>& clean_up) const {
  if (id_ && allocation_id(memory_).value_or(*id_) != id_) return;
  if (const ContextScope scope(context_, std::nothrow); scope.entered()) clean_up();
}

std::optional<std::string> gpu_problem() {
  if (driver_problem()) return driver_problem();
  if (gpu_count() == 0) return "NVIDIA's driver sees no GPU";
  if (!first_supported_gpu()) return "the GPU is older than Turing (compute capability 7.5)";
  return std::nullopt;
}

Context describe_gpu(std::optional<int> ordinal) {
  if (const auto problem = gpu_problem()) fail("cannot use a GPU: {}", *problem);
  if (ordinal && (*ordinal < 0 || *ordinal >= gpu_count())) {
    fail("there is no GPU cuda:{}: this process sees {}, numbered from 0", *ordinal, gpu_count());
  }
  const std::optional<int> current = gpu_of_current_context();
  Context context = facts_of(ordinal.value_or(current.value_or(first_supported_gpu().value_or(0))));
  if (context.gpu.architecture < oldest_architecture) {
    fail("cuda:{} ({}) is older than Turing (compute capability 7.5). Choose another device",
         context.ordinal, context.name);
  }
  return context;
}

Context bind_context(std::optional<int> ordinal) {
  Context context = describe_gpu(ordinal);
  if (gpu_of_current_context() == context.ordinal) {
    check(driver().cuCtxGetCurrent(&context.handle), "find the current context");
  } else {
    // Kept for the life of the process, as CUDA's runtime does: starting it again is slow.
    check(driver().cuDevicePrimaryCtxRetain(&context.handle, device_at(context.ordinal)),
          "start the GPU");
  }
  context.lifeline = std::make_shared<Lifeline>(context.handle);
  return context;
}

ContextScope::ContextScope(CUcontext context, std::nothrow_t /*unused*/)
    : result_(driver().cuCtxPushCurrent(context)) {
  if (entered()) driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextScope::ContextScope(const Context& context) : ContextScope(context.handle, std::nothrow) {
  check(result_, "enter the context that the engine was made in");
}

ContextScope::~ContextScope() {
  if (!entered()) return;
  driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

Owned<CUstream> make_stream(const Context& context) {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  return own(context, stream, driver().cuStreamDestroy);
}

Owned<CUevent> make_event(const Context& context, unsigned flags) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, flags), "create an event");
  return own(context, event, driver().cuEventDestroy);
}

void wait_for(CUstream stream) {
  check(driver().cuStreamSynchronize(stream), "finish the work on a stream");
}

bool captures(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().cuStreamIsCapturing(stream, &status), "query the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace quench::cuda
