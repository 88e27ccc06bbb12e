// The threads of a cluster, as fibers on one CPU thread.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <tuple>

#include "launch.h"

shim::Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr size_t stack_bytes = size_t{1} << 20;
constexpr unsigned warp_size = 32;
constexpr int most_idle_rounds = 10000;

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
  Site site;
  std::vector<char> exchanged[2];  ///< By the parity of the generation.
};

struct Fiber {
  void* jump[5] = {};
  bool is_done = true;
  bool is_polling = false;
  bool has_waited = false;
  const Barrier* barrier = nullptr;  ///< It sleeps until this has left `generation`.
  unsigned generation = 0;
  unsigned proxy_fences = 0;
};

struct GenericAccess {
  const Fiber* fiber = nullptr;
  unsigned proxy_fences = 0;  ///< That it had passed by then.
};

struct Block {
  Dim3 index;
  std::vector<GenericAccess> last_accesses;  ///< To each 16 bytes of shared memory.
  std::unique_ptr<char, decltype(&std::free)> shared = {nullptr, std::free};
};

// swapcontext makes a system call, so it only starts a fiber and the builtins do the rest.
struct Machine {
  Launch* launch = nullptr;
  void* jump[5] = {};
  std::deque<Fiber> fibers;
  unsigned current = 0;
  std::vector<Block> blocks;
  std::map<std::tuple<unsigned, unsigned>, Barrier> barriers;  ///< By first thread and count.
  Barrier inputs;                                              ///< Generation 1 once released.
} machine;

[[noreturn]] __attribute__((noinline)) void jump_to(void** jump) { __builtin_longjmp(jump, 1); }

__attribute__((noinline)) void switch_between(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump_to(to);
}

Fiber& self() { return machine.fibers[machine.current]; }
void pause() { switch_between(self().jump, machine.jump); }

void sleep_on(const Barrier& barrier) {
  self().barrier = &barrier;
  self().generation = barrier.generation;
  pause();
}

void fiber_main() {
  while (true) {
    self().is_done = true;
    pause();
    machine.launch->kernel(machine.launch->arguments.data());
  }
}

__attribute__((noinline)) void add_fiber() {
  machine.current = machine.fibers.size();
  machine.fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = stack_bytes;
  context.uc_stack.ss_sp = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fault("no memory for a stack");
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(machine.jump) == 0) setcontext(&context);
}

/// That of the `count` threads around this one, counting from the start of its block or cluster.
Barrier& barrier_of(unsigned count) {
  const unsigned place = count > blockDim.x ? machine.current : threadIdx.x;
  return machine.barriers[{machine.current - place % count, count}];
}

void arrive(Barrier& barrier, unsigned count, const Site& site) {
  if (barrier.arrived == 0) barrier.site = site;
  if (site.line() != barrier.site.line() || site.file_name() != barrier.site.file_name()) {
    std::fprintf(stderr, "%s:%u and %s:%u\n", site.file_name(), site.line(),
                 barrier.site.file_name(), barrier.site.line());
    fault("threads meet at different barriers");
  }
  if (++barrier.arrived < count) return sleep_on(barrier);
  barrier.arrived = 0;
  ++barrier.generation;
}

/// Returns whether the thread did more than poll.
bool resume(unsigned thread) {
  Fiber& fiber = machine.fibers[thread];
  if (fiber.is_done) return false;
  if (fiber.barrier != nullptr && fiber.barrier->generation == fiber.generation) return false;
  fiber.barrier = nullptr;
  fiber.is_polling = false;
  machine.current = thread;
  threadIdx = {thread % blockDim.x, 0, 0};
  blockIdx = machine.blocks[cluster_rank()].index;
  switch_between(machine.jump, fiber.jump);
  return !fiber.is_polling;
}

/// Lets each warp get as far ahead of the others as it can.
bool run_round(unsigned warps, bool backwards) {
  bool progressed = false;
  for (unsigned i = 0; i < warps; ++i) {
    const unsigned first = (backwards ? warps - 1 - i : i) * warp_size;
    for (bool again = true; again; progressed = progressed || again) {
      again = false;
      for (unsigned lane = 0; lane < warp_size; ++lane) again = resume(first + lane) || again;
    }
  }
  return progressed;
}

void set_inputs_ready(bool ready) {
  machine.inputs.generation = ready ? 1 : 0;
  for (const std::span<char> buffer : machine.launch->activations) {
    (ready ? __asan_unpoison_memory_region : __asan_poison_memory_region)(buffer.data(),
                                                                          buffer.size());
  }
}

void start_cluster(Dim3 first) {
  const Launch& launch = *machine.launch;
  const Dim3 shape = launch.cluster;
  machine.barriers.clear();
  for (unsigned rank = 0; rank < machine.blocks.size(); ++rank) {
    Block& block = machine.blocks[rank];
    block.index = {first.x + rank % shape.x, first.y + rank / shape.x % shape.y,
                   first.z + rank / shape.x / shape.y};
    std::memset(block.shared.get(), 0xFF, launch.shared_bytes);
    block.last_accesses.assign(launch.shared_bytes / 16 + 1, {});
  }
  for (unsigned thread = 0; thread < machine.blocks.size() * launch.threads; ++thread) {
    Fiber& fiber = machine.fibers[thread];
    fiber.is_done = fiber.has_waited = false;
  }
}

void run_cluster(Dim3 first, bool backwards) {
  start_cluster(first);
  const auto threads = static_cast<unsigned>(machine.blocks.size()) * blockDim.x;
  const auto begin = machine.fibers.begin();
  int idle_rounds = 0;
  while (!std::all_of(begin, begin + threads, [](const Fiber& fiber) { return fiber.is_done; })) {
    idle_rounds = run_round(threads / warp_size, backwards) ? 0 : idle_rounds + 1;
    if (idle_rounds == 1) set_inputs_ready(true);
    if (idle_rounds == most_idle_rounds) fault("some threads wait for others that never come");
  }
  for (auto block = begin; block != begin + threads; block += blockDim.x) {
    const auto has_waited = [](const Fiber& fiber) { return fiber.has_waited; };
    if (std::none_of(block, block + blockDim.x, has_waited)) fault("no wait_for_inputs()");
  }
}

}  // namespace

void fault(const char* message) {
  std::fprintf(stderr, "%s, in block (%u, %u, %u), thread %u\n", message, blockIdx.x, blockIdx.y,
               blockIdx.z, threadIdx.x);
  std::_Exit(1);
}

void sync_group(unsigned count, Site site) { arrive(barrier_of(count), count, site); }
void sync_block(Site site) { sync_group(blockDim.x, site); }
void sync_cluster(Site site) { sync_group(machine.blocks.size() * blockDim.x, site); }

const void* exchange_bytes(const void* mine, size_t bytes, unsigned count, Site site) {
  Barrier& barrier = barrier_of(count);
  std::vector<char>& all = barrier.exchanged[barrier.generation % 2];
  all.resize(std::max(all.size(), bytes * count));
  std::memcpy(&all[threadIdx.x % count * bytes], mine, bytes);
  arrive(barrier, count, site);
  return all.data();
}

void yield() {
  self().is_polling = true;
  pause();
}

void wait_for_inputs() {
  self().has_waited = true;
  if (machine.inputs.generation == 0) sleep_on(machine.inputs);
}

char* shared_memory(unsigned rank) { return machine.blocks.at(rank).shared.get(); }
unsigned cluster_rank() { return machine.current / blockDim.x; }
unsigned thread_in_cluster() { return machine.current; }

void note_generic_access(unsigned address) {
  std::vector<GenericAccess>& accesses = machine.blocks[cluster_rank()].last_accesses;
  if (address / 16 >= accesses.size()) fault("an address beyond shared memory");
  accesses[address / 16] = {&self(), self().proxy_fences};
}

void note_proxy_fence() { ++self().proxy_fences; }

void check_async_write(unsigned rank, unsigned address) {
  const GenericAccess& last = machine.blocks.at(rank).last_accesses.at(address / 16);
  if (last.fiber != nullptr && last.fiber->proxy_fences == last.proxy_fences) {
    fault("TMA overwrites what a thread has read, with no proxy fence between");
  }
}

void run(Launch& launch) {
  std::fprintf(stderr, "launching %s\n", launch.name.c_str());
  machine.launch = &launch;
  blockDim = {launch.threads, 1, 1};
  gridDim = launch.grid;
  const Dim3 shape = launch.cluster;
  if (launch.threads % warp_size != 0 || launch.threads > 1024) fault("a bad number of threads");
  if (gridDim.y > 65535 || gridDim.z > 65535) fault("the grid is too large");
  if (gridDim.x % shape.x + gridDim.y % shape.y + gridDim.z % shape.z != 0) {
    fault("clusters do not tile the grid");
  }

  machine.blocks.resize(size_t{shape.x} * shape.y * shape.z);
  for (Block& block : machine.blocks) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 1024, launch.shared_bytes) != 0) fault("no shared memory");
    block.shared.reset(static_cast<char*>(memory));
  }
  while (machine.fibers.size() < machine.blocks.size() * launch.threads) add_fiber();

  const Dim3 count = {gridDim.x / shape.x, gridDim.y / shape.y, gridDim.z / shape.z};
  const unsigned clusters = count.x * count.y * count.z;
  for (unsigned i = 0; i < clusters; ++i) {
    if (i == 0 || i + 1 == clusters) set_inputs_ready(false);
    run_cluster(
        {i % count.x * shape.x, i / count.x % count.y * shape.y, i / count.x / count.y * shape.z},
        i % 2 == 1);
  }
}

}  // namespace shim
