#include "cuda/driver/memory.h"

#include <algorithm>

#include "base/error.h"

namespace quench::cuda {
namespace {

constexpr std::string_view arena_purpose = "intermediate tensors";

void check_allocation(CUresult result, size_t bytes, std::string_view purpose) {
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return check(result, "allocate memory");
  size_t free = 0;
  size_t total = 0;
  driver().cuMemGetInfo(&free, &total);
  constexpr size_t mebibyte = size_t{1} << 20U;
  fail(
      "out of GPU memory: cannot allocate {} MiB for {}, with {} of {} MiB free. Use smaller "
      "shapes or a lower precision, or free some GPU memory",
      round_up(bytes, mebibyte) / mebibyte, purpose, free / mebibyte, total / mebibyte);
}

CUmemAllocationProp memory_on(const Context& context) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = context.ordinal;
  return properties;
}

size_t page_bytes(const Context& context) {
  const CUmemAllocationProp properties = memory_on(context);
  size_t bytes = 0;
  check(driver().cuMemGetAllocationGranularity(&bytes, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "query the page size");
  return bytes;
}

DeviceMemory memory_from_driver(const Context& context, size_t bytes, std::string_view purpose) {
  Address address = 0;
  check_allocation(driver().cuMemAlloc(&address, bytes), bytes, purpose);
  return own(context, pointer_at(address),
             [](void* start) { driver().cuMemFree(address_of(start)); });
}

DeviceMemory memory_from_caller(const Context& context, size_t bytes, std::string_view purpose) {
  struct Loan {
    std::shared_ptr<void> memory;
    DeviceMemory fence;  ///< Freed first, because that waits for the GPU and a pool does not.
  };
  // Unlike the legacy stream, this one may be waited for while another thread captures.
  const auto loan = std::make_shared<Loan>(Loan{context.allocator(bytes, CU_STREAM_PER_THREAD)});
  if (!loan->memory) {
    fail("out of GPU memory: your allocator has refused {} bytes for {}", bytes, purpose);
  }
  if (address_of(loan->memory.get()) % buffer_alignment != 0) {
    fail("your GPU allocator must give addresses that are multiples of {}", buffer_alignment);
  }
  wait_for(CU_STREAM_PER_THREAD);
  loan->fence = memory_from_driver(context, 1, purpose);
  return {loan, loan->memory.get()};
}

}  // namespace

DeviceMemory allocate_memory(const Context& context, size_t bytes, std::string_view purpose) {
  const auto source = context.allocator ? memory_from_caller : memory_from_driver;
  return source(context, std::max<size_t>(bytes, 1), purpose);
}

void copy_memory(Address to, Address from, size_t bytes, CUstream stream) {
  if (bytes > 0) check(driver().cuMemcpyAsync(to, from, bytes, stream), "copy memory");
}

void set_memory(Address start, uint8_t value, size_t bytes, CUstream stream) {
  if (bytes > 0) check(driver().cuMemsetD8Async(start, value, bytes, stream), "fill memory");
}

Arena::Arena(const Context& context, bool may_grow) : context_(context) {
  if (!may_grow || !context.maps_memory || context.allocator) return;
  const size_t span = round_up(context.memory_bytes, page_bytes(context));
  if (driver().cuMemAddressReserve(&start_, span, 0, 0, 0) != CUDA_SUCCESS) return;
  addresses_ = own(context, pointer_at(start_),
                   [span](void* start) { driver().cuMemAddressFree(address_of(start), span); });
  fence_ = allocate_memory(context, 1, arena_purpose);
}

Address Arena::reserve(size_t bytes) {
  if (bytes <= usable_) return start_;
  if (addresses_) {
    if (bytes > context_.memory_bytes) {
      check_allocation(CUDA_ERROR_OUT_OF_MEMORY, bytes, arena_purpose);
    }
    map_more(round_up(bytes - usable_, page_bytes(context_)));
  } else {
    // Doubling bounds what the older pieces waste.
    const size_t size = std::max(bytes, 2 * usable_);
    pieces_.push_back(allocate_memory(context_, size, arena_purpose));
    start_ = address_of(pieces_.back().get());
    usable_ = size;
    held_ += size;
  }
  return start_;
}

void Arena::map_more(size_t bytes) {
  const Driver& api = driver();
  const CUmemAllocationProp properties = memory_on(context_);
  const Address end = start_ + usable_;
  CUmemGenericAllocationHandle pages = 0;
  check_allocation(api.cuMemCreate(&pages, bytes, &properties, 0), bytes, arena_purpose);
  const CUresult mapped = api.cuMemMap(end, bytes, 0, pages, 0);
  api.cuMemRelease(pages);  // The mapping keeps them.
  check_allocation(mapped, bytes, arena_purpose);
  DeviceMemory piece = own(context_, pointer_at(end),
                           [bytes](void* start) { driver().cuMemUnmap(address_of(start), bytes); });
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_allocation(api.cuMemSetAccess(end, bytes, &access, 1), bytes, arena_purpose);
  pieces_.push_back(std::move(piece));
  usable_ += bytes;
  held_ += bytes;
}

}  // namespace quench::cuda
