#include "cuda/driver/pointers.h"

#include "cuda/driver/driver.h"

namespace quench::cuda {

MemoryKind memory_kind(const void* pointer) {
  unsigned type = 0;
  unsigned is_managed = 0;
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                      CU_POINTER_ATTRIBUTE_IS_MANAGED};
  void* answers[] = {&type, &is_managed};
  const CUresult result = driver().cuPointerGetAttributes(2, attributes, answers,
                                                          reinterpret_cast<CUdeviceptr>(pointer));
  // Without an answer, the caller is taken at its word.
  if (result != CUDA_SUCCESS || is_managed != 0) return MemoryKind::shared;
  if (type == CU_MEMORYTYPE_DEVICE) return MemoryKind::device;
  return type == CU_MEMORYTYPE_HOST ? MemoryKind::shared : MemoryKind::host;
}

}  // namespace quench::cuda
