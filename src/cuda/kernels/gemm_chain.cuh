#pragma once

// Two GEMMs in one persistent Hopper kernel. A block takes all the columns of some rows through
// both, and the tensor between them stays in shared memory. Each warpgroup reads only the rows that
// it wrote there, so the warpgroups drift apart, and one's epilogue runs beside another's products.
//
// Where the second has one tile of columns and the first several, as in an MLP, each of those goes
// on at once into the second's accumulators. Only that much of the hidden layer is ever held.

#include "gemm_mainloop.cuh"

template <typename First, typename Second>
class ChainedGemm {
  using index_t = typename First::index_t;
  using A = typename First::A;
  static constexpr int consumer_warps = First::consumer_threads / 32;
  static constexpr int a_tiles = First::k_steps / First::a_reuse;
  static constexpr int first_tiles = First::columns() / First::tile_columns;
  static constexpr int second_tiles = Second::columns() / Second::tile_columns;
  static constexpr bool accumulates = first_tiles > 1 && second_tiles == 1;
  /// The K steps of the second that are multiplied at a time.
  static constexpr int second_steps = accumulates ? Second::k_steps / first_tiles : Second::k_steps;

  // Shared memory holds A's stages, the tensor between, the weights and the barriers.
  static constexpr int between_offset = First::a_stages * A::stage_bytes;
  static constexpr int between_step_bytes = First::tile_rows * 128;
  static constexpr int weights_offset = between_offset + second_steps * between_step_bytes;
  static constexpr int second_weights_offset =
      weights_offset + first_tiles * First::k_steps * First::B::stage_bytes;

  /// Streamed weights of both share a ring.
  struct Weights {
    static constexpr bool multicast = false;
    static constexpr int stage_bytes = First::weights_stage_bytes;
  };
  using PipelineOfA = OperandPipeline<A, First::a_stages, 0, First::barrier_offset + 16>;
  using PipelineOfWeights = OperandPipeline<Weights, First::stages, weights_offset,
                                            First::barrier_offset + 16 + 16 * First::a_stages>;

  /// A stays in its stages until the last tile of columns has read it.
  struct HeldA : PipelineOfA {
    bool is_last_use;
    QUENCH_INLINE void release_previous() const {
      if (is_last_use) PipelineOfA::release_previous();
    }
  };

 public:
  QUENCH_INLINE ChainedGemm(const First& first, const Second& second)
      : first_(first), second_(second) {}

  QUENCH_INLINE void run() const {
    if (!has_tile(0)) return wait_for_inputs();
    const int producer = shuffle<int>(threadIdx.x / 32, 0) - consumer_warps;
    if (producer == 0 && elect_one()) init();
    if constexpr (Second::moments > 0) clear_last_step();
    __syncthreads();
    if (producer < 0) {
      setmaxnreg_inc<First::consumer_registers>();
      wait_for_inputs();
      consume();
    } else {
      setmaxnreg_dec<First::producer_registers>();
      if (producer == 1 && elect_one()) produce_weights();
      __syncwarp();
      wait_for_inputs();
      if (producer == 0 && elect_one()) produce_a();
    }
  }

 private:
  static QUENCH_INLINE unsigned weights_barrier() {
    return shared_address(shared_memory()) + First::barrier_offset;
  }

  QUENCH_INLINE bool has_tile(index_t count) const {
    return index_t(blockIdx.x) + count * index_t(gridDim.x) < first_.row_tiles();
  }
  QUENCH_INLINE index_t row_tile(index_t count) const {
    const index_t id = index_t(blockIdx.x) + count * index_t(gridDim.x);
    return first_.backwards ? first_.row_tiles() - 1 - id : id;
  }

  QUENCH_INLINE auto first_box(int tile, int step) const {
    return first_.box(typename First::B{}, 0, tile * First::tile_columns, step);
  }
  QUENCH_INLINE auto second_box(int tile, int step) const {
    return second_.box(typename Second::B{}, 0, tile * Second::tile_columns, step);
  }

  QUENCH_INLINE void init() const {
    prefetch_tensor_map(first_.box(A{}, 0, 0, 0).map);
    prefetch_tensor_map(first_box(0, 0).map);
    prefetch_tensor_map(second_box(0, 0).map);
    PipelineOfA::init(consumer_warps);
    if constexpr (First::stationary_weights) {
      mbarrier_init(weights_barrier(), 1);
    } else {
      PipelineOfWeights::init(consumer_warps);
    }
    fence_async_proxy();
  }

  /// The moments of a row are taken over whole K steps, and the first GEMM may not fill the last.
  static QUENCH_INLINE void clear_last_step() {
    auto* words = reinterpret_cast<Vector<unsigned, 4>*>(shared_memory() + weights_offset -
                                                         between_step_bytes);
    for (unsigned i = threadIdx.x; i < between_step_bytes / 16; i += blockDim.x) words[i] = {};
  }

  QUENCH_INLINE void produce_a() const {
    PipelineOfA pipeline;
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
#pragma unroll 1
      for (int a_tile = 0; a_tile < a_tiles; ++a_tile) {
        pipeline.produce(first_.box(A{}, 0, row_tile(count), a_tile * First::a_reuse),
                         A::box_bytes);
      }
    }
  }

  /// Calls `load(box, bytes, offset if stationary)` for the weights, in the order of their use.
  template <typename Load>
  QUENCH_INLINE void for_each_box_of_weights(Load load) const {
    const auto load_second = [&](int tile, int first_step) {
#pragma unroll 1
      for (int step = first_step; step < first_step + second_steps; ++step) {
        load(second_box(tile, step), Second::B::box_bytes, second_weights(tile, step).offset());
      }
    };
#pragma unroll 1
    for (int tile = 0; tile < first_tiles; ++tile) {
#pragma unroll 1
      for (int step = 0; step < First::k_steps; ++step) {
        load(first_box(tile, step), First::B::box_bytes, first_weights(tile, step).offset());
      }
      if constexpr (accumulates) load_second(0, tile * second_steps);
    }
#pragma unroll 1
    for (int tile = 0; !accumulates && tile < second_tiles; ++tile) load_second(tile, 0);
  }

  QUENCH_INLINE void produce_weights() const {
    if constexpr (First::stationary_weights) {
      mbarrier_arrive_expect_tx(weights_barrier(),
                                first_tiles * First::k_steps * First::B::box_bytes +
                                    second_tiles * Second::k_steps * Second::B::box_bytes);
      for_each_box_of_weights([](const auto& box, int, unsigned offset) {
        tma_load(shared_address(shared_memory()) + offset, box, weights_barrier());
      });
    } else {
      PipelineOfWeights pipeline;
#pragma unroll 1
      for (index_t count = 0; has_tile(count); ++count) {
        for_each_box_of_weights(
            [&](const auto& box, int bytes, unsigned) { pipeline.produce(box, bytes); });
      }
    }
  }

  static QUENCH_INLINE auto first_weights(int tile, int step = 0) {
    constexpr int bytes = First::B::stage_bytes;
    return ResidentOperand<bytes>{weights_offset + unsigned(tile * First::k_steps + step) * bytes};
  }
  static QUENCH_INLINE auto second_weights(int tile, int step = 0) {
    constexpr int bytes = Second::B::stage_bytes;
    return ResidentOperand<bytes>{second_weights_offset +
                                  unsigned(tile * Second::k_steps + step) * bytes};
  }

  template <typename P, int steps, typename Left, typename Stationary>
  static QUENCH_INLINE void multiply(WarpgroupMma<P>& mma, RegisterEpilogue<P>& epilogue, Left& a,
                                     Stationary stationary, PipelineOfWeights& streamed) {
    if constexpr (First::stationary_weights) {
      multiply_tile<P, steps>(mma, epilogue, a, stationary, [] {});
    } else {
      multiply_tile<P, steps>(mma, epilogue, a, streamed, [] {});
    }
  }

  /// One tile of the first GEMM's columns, into shared memory.
  QUENCH_INLINE void compute_first(index_t row_tile, int tile, PipelineOfA& a,
                                   PipelineOfWeights& weights) const {
    WarpgroupMma<First> mma;
    RegisterEpilogue<First> epilogue(first_, first_, row_tile, tile * First::tile_columns, mma);
    epilogue.start();
    HeldA held = {a, tile == first_tiles - 1};
    multiply<First, First::k_steps>(mma, epilogue, held, first_weights(tile), weights);
    if (tile == first_tiles - 1) a = held;

    using Element = typename First::Element;
    constexpr int width = First::forwarded_width;
    const int first_column = accumulates ? 0 : tile * First::tile_columns;
    epilogue.finish([&](int row, int column, const float(&values)[width]) {
      const unsigned byte = (first_column + column) / First::vector_width * width * sizeof(Element);
      const unsigned offset =
          byte / 128 * between_step_bytes + row * 128 + (byte % 128 ^ row % 8 * 16);
      *shared_pointer<Vector<Element, width>>(shared_address(shared_memory()) + between_offset +
                                              offset) = pack<Element>(values);
    });
    if (!accumulates && tile < first_tiles - 1) return;
    fence_async_proxy();
    named_barrier_sync<128>(threadIdx.x / 128);
  }

  QUENCH_INLINE void consume() const {
    if constexpr (First::stationary_weights) mbarrier_wait(weights_barrier(), 0);
    PipelineOfA a;
    PipelineOfWeights weights;
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
      const index_t rows = row_tile(count);
#pragma unroll 1
      for (int tile = 0; !accumulates && tile < first_tiles; ++tile) {
        compute_first(rows, tile, a, weights);
      }
#pragma unroll 1
      for (int tile = 0; tile < second_tiles; ++tile) {
        WarpgroupMma<Second> mma;
        RegisterEpilogue<Second> epilogue(second_, first_, rows, tile * Second::tile_columns, mma);
        if constexpr (!accumulates) epilogue.start();
#pragma unroll 1
        for (int part = 0; part < (accumulates ? first_tiles : 1); ++part) {
          if constexpr (accumulates) compute_first(rows, part, a, weights);
          ResidentOperand<between_step_bytes> between = {between_offset};
          multiply<Second, second_steps>(mma, epilogue, between,
                                         second_weights(tile, part * second_steps), weights);
        }
        if constexpr (accumulates) epilogue.start();
        epilogue.finish();
      }
    }
  }

  const First& first_;
  const Second& second_;
};

template <typename First, typename Second>
QUENCH_INLINE void chained_gemm(const First& first, const Second& second) {
  static_assert(ChainedGemmProblems<First, Second>);
  ChainedGemm<First, Second>(first, second).run();
}
