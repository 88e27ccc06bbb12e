#pragma once

// Non-maximum suppression. One block serves a row, and sorts only as many of its candidates as it
// reaches. Where a row is long, many blocks first cut it down to a shortlist.

#include "sorts.cuh"

/// A box, with its low corner first. See ir/nms.cpp, whose roundings these are.
template <typename Problem>
struct alignas(16) CandidateBox {
  using I = typename Problem::index_t;
  float left, top, right, bottom;
  int label;
  int next;  ///< Of a kept box: the place of the next in its chain, or -1.
  I position;

  static QUENCH_INLINE CandidateBox read(const Problem& problem, I row, I position) {
    float at[4];
    problem.box(row, position, 0, at);
    const bool across = at[0] > at[2];
    const bool down = at[1] > at[3];
    return {across ? at[2] : at[0],
            down ? at[3] : at[1],
            across ? at[0] : at[2],
            down ? at[1] : at[3],
            int(position - quotient<I>(position, problem.classes()) * problem.classes()),
            -1,
            position};
  }

  QUENCH_INLINE float area(float margin) const {
    return unfused_mul(unfused_add(unfused_add(right, -left), margin),
                       unfused_add(unfused_add(bottom, -top), margin));
  }

  QUENCH_INLINE bool hides(const CandidateBox& other) const {
    const bool meets = (label == other.label) & (left <= other.right) & (other.left <= right) &
                       (top <= other.bottom) & (other.top <= bottom);
    if (!meets) return false;
    const CandidateBox intersection = {greater(left, other.left), greater(top, other.top),
                                       lesser(right, other.right), lesser(bottom, other.bottom)};
    const float shared = intersection.area(Problem::intersection_margin);
    const float both = unfused_add(area(Problem::box_margin), other.area(Problem::box_margin));
    return shared / unfused_add(both, -shared) > Problem::threshold;
  }
};

/// One row's scores, and its memory in scratch. Of two entries, the lesser is the better.
///
/// Scratch holds every row's kept boxes, unless shared memory does. Then for each row it has a
/// counter, the parts' bounds and the shortlist.
template <typename Problem>
struct NmsRow {
  static_assert(NmsProblem<Problem>);
  using I = typename Problem::index_t;
  using Count = Unsigned<I>;
  using Entry = SortEntry<true, Problem>;
  using Box = CandidateBox<Problem>;

  struct Worse {
    static QUENCH_INLINE Entry apply(const Entry& a, const Entry& b) { return a < b ? b : a; }
  };
  static QUENCH_INLINE Entry better(const Entry& a, const Entry& b) { return a < b ? a : b; }
  static QUENCH_INLINE bool reaches(const Entry& entry, const Entry& bound) {
    return !(bound < entry) & (entry < Entry::none());
  }

  const Problem& problem;
  I index;

  QUENCH_INLINE I vectors() const { return ceil_div<I>(problem.columns(), 4); }

  /// Vectors of four scores, `stride` vectors apart. What is no candidate is `none`.
  template <int count>
  QUENCH_INLINE void read(I first, I stride, Entry (&entries)[count]) const {
    float scores[count / 4][4];
#pragma unroll
    for (int i = 0; i < count / 4; ++i) {
      problem.operand(index, 4 * lesser(first + i * stride, vectors()), scores[i]);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const I column = 4 * lesser(first + i / 4 * stride, vectors()) + i % 4;
      const float score = scores[i / 4][i % 4];
      const bool counts = (column < problem.columns()) & (score > -infinity());
      entries[i] = counts ? Entry::of(score, column) : Entry::none();
    }
  }

  QUENCH_INLINE Box* boxes_in_scratch(long long row) const {
    const long long each = Problem::kept_offset > 0 ? 0 : problem.wanted();
    return reinterpret_cast<Box*>(problem.scratch) + row * each;
  }
  QUENCH_INLINE Entry* bounds() const {
    const long long each = 1LL + Problem::parts + problem.columns();
    return reinterpret_cast<Entry*>(boxes_in_scratch(problem.rows())) + index * each + 1;
  }
  QUENCH_INLINE Count* listed() const { return reinterpret_cast<Count*>(bounds() - 1); }
  QUENCH_INLINE Entry* shortlist() const { return bounds() + Problem::parts; }
};

/// Lists, in no order, candidates among which are the best `limit`. Each part of the row finds a
/// bound that its share of that many reach, and whatever reaches the worst bound is listed. The
/// parts interleave, so that their bounds are alike.
template <typename Problem>
struct Shortlister {
  using Row = NmsRow<Problem>;
  using I = typename Row::I;
  using Entry = typename Row::Entry;
  static constexpr int threads = 256;
  static constexpr int parts = Problem::parts;
  static constexpr int share = (Problem::limit + parts - 1) / parts;
  static_assert(share <= threads);

  const Problem& problem;
  Row row = {problem, I(blockIdx.x / parts)};
  int part = blockIdx.x % parts;
  int lane = threadIdx.x % 32;

  /// Whole warps visit, with 16 entries for each thread.
  template <typename Visit>
  QUENCH_INLINE void for_each_tile(Visit visit) const {
    constexpr I stride = threads * parts;
    const I start = (I(threadIdx.x / 32) * parts + part) * 32;
#pragma unroll 1
    for (int tile = 0; start + I(tile) * 4 * stride < row.vectors(); tile = opaque(tile + 1)) {
      Entry entries[16];
      row.read(start + I(tile) * 4 * stride + lane, stride, entries);
      visit(entries);
    }
  }

  QUENCH_INLINE void find_bound() const {
    wait_for_inputs();
    if (row.index >= problem.rows()) return;
    Entry best = Entry::none();
    for_each_tile([&](const Entry(&entries)[16]) {
#pragma unroll
      for (const Entry& entry : entries) best = Row::better(best, entry);
    });
    Entry* bests = reinterpret_cast<Entry*>(shared_memory());
    bests[threadIdx.x] = best;
    sort_in_block<threads>(bests, threads);
    if (threadIdx.x != 0) return;
    row.bounds()[part] = bests[share - 1];
    if (part == 0) *row.listed() = 0;
  }

  QUENCH_INLINE void gather() const {
    wait_for_inputs();
    if (row.index >= problem.rows()) return;
    Entry bound = {};
#pragma unroll
    for (int first = 0; first < parts; first += 32) {
      bound = Row::Worse::apply(bound, row.bounds()[lesser(first + lane, parts - 1)]);
    }
    bound = warp_reduce<typename Row::Worse, 32>(bound);

    for_each_tile([&](const Entry(&entries)[16]) {
      int mine = 0;
#pragma unroll
      for (const Entry& entry : entries) mine += Row::reaches(entry, bound);
      // One atomic for the warp, as the whole row shares the counter.
      int through = mine;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = shuffle(through, greater(lane - distance, 0));
        if (lane >= distance) through += earlier;
      }
      typename Row::Count first = 0;
      if (lane == 31 && through > 0) {
        first = atomic_advance<typename Row::Count>(row.listed(), through);
      }
      Entry* next = row.shortlist() + shuffle(first, 31) + (through - mine);
#pragma unroll
      for (const Entry& entry : entries) {
        if (Row::reaches(entry, bound)) *next++ = entry;
      }
    });
  }
};

/// Takes a row's candidates in sorted batches, until it has kept enough. Kept boxes are chained by
/// their labels, the latest round's first, so that a candidate meets few of other classes.
template <typename Problem>
struct Suppressor {
  using Row = NmsRow<Problem>;
  using I = typename Row::I;
  using Count = typename Row::Count;
  using Entry = typename Row::Entry;
  using Box = typename Row::Box;
  static constexpr int threads = 1024;
  static constexpr int capacity = 2048;
  static constexpr int chains = 256;

  struct Shared {
    Box leaders[32];
    Entry batch[capacity];
    Entry warp_bounds[32];
    int survivors[32];    ///< In each warp.
    unsigned hiders[32];  ///< For each leader, a bit for each earlier one that would hide it.
    int heads[chains];
    Count found;
    int visible;  ///< How many of the batch no kept box hides.
  };
  static_assert(sizeof(Box) == 32);
  static_assert(Problem::kept_offset == 0 || Problem::kept_offset == sizeof(Shared));

  const Problem& problem;
  Row row = {problem, I(blockIdx.x)};
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Box* kept_boxes = Problem::kept_offset > 0
                        ? reinterpret_cast<Box*>(shared_memory() + Problem::kept_offset)
                        : row.boxes_in_scratch(row.index);
  int lane = threadIdx.x % 32;
  int warp = threadIdx.x / 32;

  /// Visits this thread's share of the `listed` entries, or of the row if there is no shortlist,
  /// eight at a time.
  template <typename Visit>
  QUENCH_INLINE void for_each_tile(I listed, Visit visit) const {
    constexpr int step = Problem::parts > 0 ? 8 * threads : 2 * threads;
    const I end = Problem::parts > 0 ? listed : row.vectors();
#pragma unroll 1
    for (int tile = 0; tile < ceil_div<I>(end, step); tile = opaque(tile + 1)) {
      const I first = I(tile) * step + I(threadIdx.x);
      Entry entries[8];
      if constexpr (Problem::parts > 0) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const I at = first + i * threads;
          entries[i] = at < listed ? row.shortlist()[at] : Entry::none();
        }
      } else {
        row.read(first, threads, entries);
      }
      visit(entries);
    }
  }

  template <typename Visit>
  QUENCH_INLINE void for_each_entry(I listed, Visit visit) const {
    for_each_tile(listed, [&](const Entry(&entries)[8]) {
#pragma unroll
      for (const Entry& entry : entries) visit(entry);
    });
  }

  /// Of groups of `lanes` threads, the worst best entry that follows `last`. For g groups, about
  /// g log g entries reach it.
  QUENCH_INLINE Entry next_bound(I listed, const Entry& last, int lanes) const {
    Entry bound = Entry::none();
    for_each_entry(listed, [&](const Entry& entry) {
      if (last < entry) bound = Row::better(bound, entry);
    });
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const Entry other = shuffle_xor(bound, step);
      bound = step < lanes ? Row::better(bound, other) : Row::Worse::apply(bound, other);
    }
    if (lane == 0) shared.warp_bounds[warp] = bound;
    __syncthreads();
    return warp_reduce<typename Row::Worse, 32>(shared.warp_bounds[lane]);
  }

  /// Puts the entries from after `last` to `bound` into the batch, and counts them. If they do not
  /// fit, those that did are a sample from which to tighten the bound.
  QUENCH_INLINE int fill_batch(I listed, const Entry& last, Entry& bound) const {
    for (;;) {
      if (threadIdx.x == 0) shared.found = shared.visible = 0;
      __syncthreads();
      for_each_entry(listed, [&](const Entry& entry) {
        if (!(last < entry) || !Row::reaches(entry, bound)) return;
        const Count slot = atomic_advance<Count>(&shared.found, 1);
        if (slot < capacity) shared.batch[slot] = entry;
      });
      __syncthreads();
      const Count found = shared.found;
      if (found <= capacity) return found;
      sort_in_block<threads>(shared.batch, capacity);
      bound = shared.batch[capacity * capacity / 2 / found];
    }
  }

  /// By a kept box from place `first` on, where some round has started.
  QUENCH_INLINE bool is_hidden(const Box& box, int first) const {
    for (int place = shared.heads[box.label % chains]; place >= first;) {
      const Box better = kept_boxes[place];
      if (better.hides(box)) return true;
      place = better.next;
    }
    return false;
  }

  /// Spares sorting those of the batch that are hidden already, which in a crowd are nearly all,
  /// and gives how many remain.
  QUENCH_INLINE int drop_hidden(int count) const {
    constexpr int each = capacity / threads;
    Entry mine[each];
    Box boxes[each];
#pragma unroll
    for (int i = 0; i < each; ++i) {
      mine[i] = shared.batch[lesser<int>(threadIdx.x + i * threads, count - 1)];
      boxes[i] = Box::read(problem, row.index, mine[i].position);
    }
    bool stays[each];
    bool any_stays = false;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      stays[i] = int(threadIdx.x) + i * threads < count && !is_hidden(boxes[i], 0);
      any_stays |= stays[i];
    }
    if (!sync_block_any<threads>(any_stays)) return 0;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      if (stays[i]) shared.batch[atomic_increment(&shared.visible)] = mine[i];
    }
    __syncthreads();
    return shared.visible;
  }

  /// Makes one batch of all the entries after `last` that no kept box hides. Gives their number,
  /// which may be more than fit.
  QUENCH_INLINE int fill_with_visible(I listed, const Entry& last) const {
    if (threadIdx.x == 0) shared.visible = 0;
    __syncthreads();
    const auto is_due = [&](const Entry& entry) {
      return (last < entry) & (entry < Entry::none());
    };
    for_each_tile(listed, [&](const Entry(&entries)[8]) {
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        Box boxes[4];  // As many loads in flight as there are registers for.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Entry& entry = entries[first + i];
          boxes[i] = Box::read(problem, row.index, is_due(entry) ? entry.position : 0);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (!is_due(entries[first + i]) || is_hidden(boxes[i], 0)) continue;
          const int slot = atomic_increment(&shared.visible);
          if (slot < capacity) shared.batch[slot] = entries[first + i];
        }
      }
    });
    __syncthreads();
    return shared.visible;
  }

  /// With a thread for each entry, it needs no network and its many barriers: an entry's place is
  /// the number of better ones. Those of its own run are counted, and then each run is searched.
  QUENCH_INLINE void sort_batch(int count) const {
    if (count > threads) return sort_in_block<threads>(shared.batch, count);
    constexpr int run = 64;
    const int own = threadIdx.x;
    const int own_run = own - own % run;
    Entry mine = own < count ? shared.batch[own] : Entry::none();
    if (own >= count) shared.batch[own] = mine;
    __syncthreads();
    const auto move_to = [&](int place) {
      __syncthreads();
      if (own < count) shared.batch[place] = mine;
      __syncthreads();
    };

    int place = own_run;
    if (own < count) {
#pragma unroll 16
      for (int i = 0; i < run; ++i) place += shared.batch[own_run + i] < mine;
    }
    move_to(place);
    if (count <= run) return;

    mine = shared.batch[own];  // Neighbours now probe near each other, in different banks.
    place = 0;
#pragma unroll 1
    for (int first = 0; own < count && first < count; first += 2 * run) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Entry* entries = shared.batch + first + i * run;
        int better = 0;
#pragma unroll
        for (int step = run / 2; step > 0; step /= 2) {
          better += entries[better + step - 1] < mine ? step : 0;
        }
        place += better + (entries[better] < mine);
      }
    }
    move_to(place);
  }

  /// For one warp: stores the `chosen` leaders from place `kept` on, at the front of their chains.
  QUENCH_INLINE void store_leaders(unsigned chosen, int kept) const {
    const auto place_of = [&](unsigned bit) { return kept + bit_count(chosen & (bit - 1)); };
    const unsigned own_bit = 1U << lane;
    const bool is_kept = (chosen & own_bit) != 0 && place_of(own_bit) < problem.wanted();
    Box box = shared.leaders[is_kept ? lane : 0];
    const int chain = box.label % chains;
    unsigned in_chain = warp_ballot(is_kept);
#pragma unroll
    for (int digit = 1; digit < chains; digit *= 2) {
      const unsigned with_digit = warp_ballot((chain & digit) != 0);
      in_chain &= (chain & digit) != 0 ? with_digit : ~with_digit;
    }
    const unsigned later = in_chain & ~(2 * own_bit - 1);
    box.next = later != 0 ? place_of(later & -later) : shared.heads[chain];
    __syncwarp();
    if (!is_kept) return;
    kept_boxes[place_of(own_bit)] = box;
    if ((in_chain & (own_bit - 1)) == 0) shared.heads[chain] = place_of(own_bit);
  }

  /// Keeps those of the first `count` leaders that no other kept one hides. Gives the new total.
  QUENCH_INLINE I keep_leaders(int count, I kept) const {
    const bool is_pair = lane < warp && warp < count;
    const unsigned found = warp_ballot(is_pair && shared.leaders[lane].hides(shared.leaders[warp]));
    if (lane == 0) shared.hiders[warp] = found;
    __syncthreads();
    // Each round settles at least one more, and mostly all.
    const unsigned hiders = shared.hiders[lane];
    unsigned chosen = ~0U;
    unsigned before;
    do {
      before = chosen;
      chosen = warp_ballot(lane < count && (hiders & chosen) == 0);
    } while (chosen != before);

    if (warp == 0) store_leaders(chosen, kept);
    __syncthreads();
    return lesser<I>(kept + bit_count(chosen), problem.wanted());
  }

  /// Gives each thread one of `count` sorted candidates. In each round, those that a kept box hides
  /// drop out, and the best 32 that survive, the leaders, are settled among themselves. None is
  /// hidden by the first `compared` kept boxes.
  QUENCH_INLINE I sift(const Entry* candidates, int count, I compared, I kept) const {
    bool survives = int(threadIdx.x) < count;
    const Box mine = Box::read(problem, row.index, candidates[survives ? threadIdx.x : 0].position);
    __syncthreads();
    for (;;) {
      survives = survives && !is_hidden(mine, compared);
      compared = kept;
      const unsigned votes = warp_ballot(survives);
      if (lane == 0) shared.survivors[warp] = bit_count(votes);
      __syncthreads();
      // The low half counts all survivors, and the high half those of earlier warps.
      const int sums =
          warp_reduce<scalar::Sum, 32>(shared.survivors[lane] * (lane < warp ? 0x10001 : 1));
      const int total = sums & 0xFFFF;
      if (total == 0) return kept;
      const int place = (sums >> 16) + bit_count(votes & ((1U << lane) - 1));
      if (survives && place < 32) {
        shared.leaders[place] = mine;
        survives = false;
      }
      __syncthreads();
      kept = keep_leaders(lesser(total, 32), kept);
      if (total <= 32 || kept == problem.wanted()) return kept;
    }
  }

  /// How many of the row's candidates are better than the one at `position`.
  QUENCH_INLINE Count rank_of(I listed, I position) const {
    Entry vector[4];
    row.read(position / 4, 0, vector);
    Entry own = {};
#pragma unroll
    for (const Entry& entry : vector) own = entry.position == Count(position) ? entry : own;
    __syncthreads();
    if (threadIdx.x == 0) shared.found = 0;
    __syncthreads();
    int better = 0;
    for_each_entry(listed, [&](const Entry& entry) { better += entry < own; });
    better = warp_reduce<scalar::Sum, 32>(better);
    if (lane == 0) atomic_advance<Count>(&shared.found, better);
    __syncthreads();
    return shared.found;
  }

  /// Hidden candidates count towards the limit too, so a batch without them may overrun it. Gives
  /// how many of the `high` kept boxes lie within it, as the first `low` do.
  QUENCH_INLINE I within_limit(I listed, I low, I high) const {
    // Mostly even the last one does.
    for (I probe = high - 1; low < high; probe = low + (high - low) / 2) {
      if (rank_of(listed, kept_boxes[probe].position) < Problem::limit) {
        low = probe + 1;
      } else {
        high = probe;
      }
    }
    return low;
  }

  QUENCH_INLINE void run() const {
    static_assert(HasEpilogue<Problem, long long, 1>);
    wait_for_inputs();
    if (row.index >= problem.rows()) return;
    const I listed = Problem::parts > 0 ? I(*row.listed()) : problem.columns();
    if (threadIdx.x < chains) shared.heads[threadIdx.x] = -1;
    I kept = 0;
    long long left = Problem::limit;
    Entry last = {};  // Better than any candidate.
    // Batches of about 300, 700 and then 1600.
    int lanes = problem.wanted() <= 200 ? 16 : 8;
    bool is_crowd = false;  // Whether all that is still visible is likely to fit in one batch.
    while (kept < problem.wanted() && left > 0 && last < Entry::none()) {
      const long long unseen = listed - (Problem::limit - left);
      Entry bound = Entry::none();
      long long found = unseen;
      int remaining = is_crowd ? fill_with_visible(listed, last) : 0;
      if (!is_crowd || remaining > capacity) {
        if (listed > threads) bound = next_bound(listed, last, lanes);
        found = fill_batch(listed, last, bound);
        remaining = kept > 0 && found > 0 ? drop_hidden(found) : found;
      }
      sort_batch(remaining);
      const int count = lesser<long long>(remaining, left);
      const I earlier = kept;
      for (int first = 0; first < count && kept < problem.wanted(); first += threads) {
        kept = sift(shared.batch + first, count - first, earlier, kept);
      }
      if (found > left && remaining < found) kept = within_limit(listed, earlier, kept);
      left -= found;
      last = bound;
      lanes = greater(lanes / 2, 4);
      is_crowd = (unseen - found) / 4 <= left && remaining * (unseen - found) <= found * threads;
    }
    for (I column = threadIdx.x; column < problem.wanted(); column += threads) {
      const long long result[] = {column < kept ? kept_boxes[column].position : -1};
      problem.finish(row.index, column, problem.fetch(row.index, column), result);
    }
  }
};
