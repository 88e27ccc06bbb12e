#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "null_driver.h"

using namespace null_driver;

namespace {

/// The GPU's memory is the host's.
struct Heap {
  std::mutex mutex;
  std::map<CUdeviceptr, size_t> sizes;
  size_t held = 0;
};

Heap& heap() {
  static Heap& one = *new Heap;  // Other statics free their memory at exit.
  return one;
}

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUdeviceptr map_pages(size_t bytes, int protection) {
  return reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

bool fits(size_t bytes) { return null_driver_bytes_held() + bytes <= memory_bytes(); }

void hold(CUdeviceptr start, size_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  heap().sizes[start] = bytes;
  heap().held += bytes;
}

/// The size, or zero if nothing starts there.
size_t release(CUdeviceptr start) {
  const std::scoped_lock lock(heap().mutex);
  const auto entry = heap().sizes.extract(start);
  if (entry.empty()) return 0;
  heap().held -= entry.mapped();
  return entry.mapped();
}

}  // namespace

size_t null_driver_bytes_held() {
  const std::scoped_lock lock(heap().mutex);
  return heap().held;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = memory_bytes();
  *free = *total - null_driver_bytes_held();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  CUdevice device = 0;
  if (const CUresult result = cuCtxGetDevice(&device); result != CUDA_SUCCESS) return result;
  if (bytesize == 0) return refuse("an allocation may not be empty");
  if (!fits(bytesize)) return CUDA_ERROR_OUT_OF_MEMORY;
  *dptr = map_pages(bytesize, PROT_READ | PROT_WRITE);
  hold(*dptr, bytesize);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
  const size_t bytes = release(dptr);
  if (bytes == 0) return refuse("only what is allocated may be freed");
  munmap(host(dptr), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void** pp, size_t bytesize) {
  *pp = new char[bytesize];
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* p) {
  delete[] static_cast<char*>(p);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned /*numAttributes*/, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  if (*attributes != CU_POINTER_ATTRIBUTE_BUFFER_ID) return CUDA_ERROR_NOT_SUPPORTED;
  const std::scoped_lock lock(heap().mutex);
  *static_cast<CUdeviceptr*>(*data) = heap().sizes.contains(ptr) ? ptr : 0;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream /*hStream*/) {
  std::memmove(host(dst), host(src), ByteCount);
  return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* pCopy, CUstream /*hStream*/) {
  if (pCopy->WidthInBytes > pCopy->srcPitch || pCopy->WidthInBytes > pCopy->dstPitch) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (size_t row = 0; row < pCopy->Height; ++row) {
    std::memmove(host(pCopy->dstDevice + row * pCopy->dstPitch),
                 host(pCopy->srcDevice + row * pCopy->srcPitch), pCopy->WidthInBytes);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream /*hStream*/) {
  std::memset(host(dstDevice), uc, N);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long /*flags*/) {
  *ptr = map_pages(size, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  munmap(host(ptr), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* /*handle*/, size_t size,
                     const CUmemAllocationProp* /*prop*/, unsigned long long /*flags*/) {
  return fits(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle /*handle*/) { return CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t /*offset*/,
                  CUmemGenericAllocationHandle /*handle*/, unsigned long long /*flags*/) {
  hold(ptr, size);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* /*desc*/,
                        size_t /*count*/) {
  mprotect(host(ptr), size, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  if (release(ptr) != size) return refuse("a mapping must be unmapped whole");
  mprotect(host(ptr), size, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* /*tensorMap*/, CUtensorMapDataType tensorDataType,
                                cuuint32_t tensorRank, void* globalAddress,
                                const cuuint64_t* globalDim, const cuuint64_t* globalStrides,
                                const cuuint32_t* boxDim, const cuuint32_t* elementStrides,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*l2Promotion*/,
                                CUtensorMapFloatOOBfill /*oobFill*/) {
  if (architecture() < 90) return refuse("tensor maps need Hopper");
  if (tensorRank == 0 || tensorRank > 5) return refuse("a tensor map has 1 to 5 axes");
  if (reinterpret_cast<uintptr_t>(globalAddress) % 16 != 0) return refuse("a misaligned tensor");
  for (cuuint32_t axis = 0; axis < tensorRank; ++axis) {
    if (globalDim[axis] == 0 || globalDim[axis] > 1ULL << 32) return refuse("a tensor's size");
    if (boxDim[axis] == 0 || boxDim[axis] > 256) return refuse("a box's sides are 1 to 256");
    if (elementStrides[axis] == 0 || elementStrides[axis] > 8) return refuse("steps are 1 to 8");
    if (axis > 0 && globalStrides[axis - 1] % 16 != 0) return refuse("a misaligned stride");
  }
  const bool is_half = tensorDataType == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ||
                       tensorDataType == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const unsigned element = tensorDataType == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : is_half ? 2 : 4;
  const unsigned row = boxDim[0] * element;
  if (row % 16 != 0) return refuse("a box's rows are multiples of 16 bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && row > 16U << swizzle) {
    return refuse("a box is wider than its swizzle");
  }
  return CUDA_SUCCESS;
}
