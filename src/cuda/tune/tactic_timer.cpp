#include "cuda/tune/tactic_timer.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"

namespace quench::cuda {
namespace {

/// A tactic is timed as a chain of launches, which lasts about this long if it can.
constexpr double chain_microseconds = 150;
constexpr int longest_chain = 12;
constexpr int replays = 4;
constexpr double longest_retried = 2000;
constexpr std::chrono::milliseconds long_race(20);

/// A first run is slowed by loading code. Allowing for that, slower ones have no chance.
bool has_a_chance(double first_run, double best_first_run) {
  return first_run <= 1.3 * best_first_run + 12;
}

/// The mean relative difference that rounding explains: bfloat16, rounded twice, comes near it.
constexpr double tolerance = 0.02;

/// Whether stores may collide, so that right tactics may differ.
bool scatters(const Region& region) {
  return std::ranges::any_of(region.body.stores, [](const Store& store) {
    return store.access.offset.variable_mask() >> (column_variable + 1) != 0;
  });
}

/// Each tactic divides the sums of rows or columns among their slots in its own way.
bool holds_sums(const Region& region, int buffer) {
  return region.body.sums_buffer() == buffer ||
         (region.next && region.next->body.sums_buffer() == buffer);
}

}  // namespace

/// One region's memory on the timer, and what is done with it.
class TacticTimer::Race {
 public:
  Race(TacticTimer& bench, const CanonicalRegion& canonical, const Point& point,
       const std::vector<Tactic>& tactics)
      : bench_(bench),
        canonical_(canonical),
        bucket_(Bucket::exactly(point)),
        tactics_(tactics),
        stream_(bench.stream_.get()),
        stopwatch_(bench.context_, bench.instruments_, 2 * tactics.size()),
        outcomes_(tactics.size()) {
    lay_out();
    start_ = bench.reserve(bytes_);
    fill();
  }

  std::vector<Outcome> run() {
    check_results();
    time_finalists();
    return outcomes_;
  }

 private:
  struct Place {
    size_t offset = 0;
    int64_t count = 0;
    DType dtype = DType::f32;
    size_t copies = 1;
  };

  size_t take(size_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes)); }

  Place take(int64_t count, DType dtype, size_t copies = 1) {
    return {take(round_up(byte_size(dtype, count)) * copies), count, dtype, copies};
  }

  Elements elements(const Place& place, size_t copy = 0) const {
    const size_t stride = round_up(byte_size(place.dtype, place.count));
    return {start_ + place.offset + copy % place.copies * stride, place.count, place.dtype};
  }

  size_t eviction_bytes() const { return bench_.cold_weights_ ? 2 * bench_.context_.l2_bytes : 0; }

  void lay_out() {
    take((bucket_.high.size() + canonical_.buffers.size()) * sizeof(int64_t));
    totals_ = take(sizeof(Comparison));
    for (const Buffer& buffer : canonical_.schedule.buffers) {
      const int64_t count = greatest_value(buffer.size, bucket_);
      // Each launch of a chain gets its own weights, or finds them evicted by the other copies.
      const size_t to_evict =
          eviction_bytes() / std::max<size_t>(byte_size(buffer.dtype, count), 1);
      const size_t copies = std::min<size_t>(to_evict, longest_chain) + 1;
      buffers_.push_back(
          take(count, buffer.dtype, buffer.kind == Buffer::Kind::constant ? copies : 1));
    }
    for (const int buffer : canonical_.region().writes) {
      if (holds_sums(canonical_.region(), buffer)) continue;
      expected_[buffer] = take(buffers_[buffer].count, buffers_[buffer].dtype);
    }
    size_t workspace_bytes = 0;
    for (const Tactic& tactic : tactics_) {
      workspace_bytes = std::max(workspace_bytes, tactic.workspace_bytes(bucket_));
      for (const OwnBuffer& own : tactic.buffers) {
        if (!own.converted_from) continue;
        converted_[{*own.converted_from, own.dtype}] = take(own.size, own.dtype);
      }
    }
    workspace_ = take(workspace_bytes);
    eviction_ = take(eviction_bytes());
  }

  void fill() const {
    std::vector<int64_t> block = bucket_.high;
    for (size_t i = 0; i < buffers_.size(); ++i) {
      block.push_back(static_cast<int64_t>(elements(buffers_[i]).data));
      for (size_t copy = 0; copy < buffers_[i].copies; ++copy) {
        bench_.instruments_.fill(elements(buffers_[i], copy), i, stream_);
      }
    }
    for (const auto& [source, place] : converted_) {
      bench_.instruments_.fill(elements(place), source.first, stream_);
    }
    copy_memory(start_, address_of(block.data()), block.size() * sizeof(int64_t), stream_);
    wait_for(stream_);
  }

  Frontier record(GraphRecorder& recorder, const Tactic& tactic, size_t copy,
                  const Frontier& after) const {
    Addresses addresses = {.sizes = start_, .parameters = canonical_.schedule.parameters};
    for (size_t i = 0; i < buffers_.size(); ++i) {
      addresses.buffers.push_back(belongs_to_caller(canonical_.schedule.buffers[i])
                                      ? start_ + (bucket_.high.size() + i) * sizeof(int64_t)
                                      : elements(buffers_[i], copy).data);
    }
    tactic.place(addresses, start_ + workspace_, [&](int buffer, DType dtype) {
      return elements(converted_.at({buffer, dtype})).data;
    });
    return tactic.record(recorder, bucket_, addresses, after);
  }

  /// Leaves the tactic's results in the buffers, and a rough time in its outcome.
  bool run_once(size_t index) {
    Outcome& outcome = outcomes_[index];
    if (!outcome.fault.empty()) return false;
    for (const int buffer : canonical_.region().writes) {
      Instruments::erase(elements(buffers_[buffer]), stream_);
    }
    try {
      const ExecutableGraph graph(
          bench_.context_, stream_, [&](GraphRecorder& recorder, const Frontier& start) {
            const Frontier begun = stopwatch_.add_stamp(recorder, 0, start);
            return stopwatch_.add_stamp(recorder, 1, record(recorder, tactics_[index], 0, begun));
          });
      outcome.microseconds = stopwatch_.laps(graph, 2, stream_).front();
    } catch (const Error& error) {
      if (driver().cuStreamSynchronize(stream_) != CUDA_SUCCESS) {
        fail("internal error: the tactic \"{}\" broke the CUDA context. Please report this. {}\n{}",
             tactics_[index].name, error.what(), canonical_.text);
      }
      outcome = {.fault = error.what()};
    }
    return outcome.fault.empty();
  }

  void remember_results() const {
    for (const auto& [buffer, place] : expected_) {
      const Elements result = elements(buffers_[buffer]);
      copy_memory(elements(place).data, result.data, result.bytes(), stream_);
    }
  }

  bool results_are_as_remembered() const {
    return scatters(canonical_.region()) || std::ranges::all_of(expected_, [&](const auto& entry) {
             Comparison sums;
             set_memory(start_ + totals_, 0, sizeof sums, stream_);
             bench_.instruments_.compare(elements(buffers_[entry.first]), elements(entry.second),
                                         start_ + totals_, stream_);
             copy_memory(address_of(&sums), start_ + totals_, sizeof sums, stream_);
             wait_for(stream_);
             return sums.one_sided == 0 && sums.differences <= tolerance * sums.written;
           });
  }

  /// Those that differ from `reference`, which has just run.
  std::vector<size_t> dissenters_from(size_t reference) {
    remember_results();
    std::vector<size_t> dissenters;
    for (size_t i = 0; i < tactics_.size(); ++i) {
      if (i != reference && run_once(i) && !results_are_as_remembered()) dissenters.push_back(i);
    }
    return dissenters;
  }

  /// Trusts the tactic that the fewest differ from, and of those the first.
  void check_results() {
    std::optional<size_t> trusted;
    std::vector<size_t> wrong;
    for (size_t i = 0; i < tactics_.size(); ++i) {
      if (!run_once(i)) continue;
      const std::vector<size_t> dissenters = dissenters_from(i);
      if (!trusted || dissenters.size() < wrong.size()) {
        trusted = i;
        wrong = dissenters;
      }
      if (2 * wrong.size() < tactics_.size()) break;
    }
    for (const size_t i : wrong) {
      outcomes_[i] = {.fault = fmt::format("its results differ from those of \"{}\"",
                                           tactics_[trusted.value_or(0)].name)};
    }
  }

  void time_finalists() {
    const double best = std::ranges::min(outcomes_, {}, &Outcome::microseconds).microseconds;
    std::vector<size_t> finalists;
    for (size_t i = 0; i < outcomes_.size(); ++i) {
      // Another process may have had the GPU for a part of the first run.
      if (!has_a_chance(outcomes_[i].microseconds, best) && best < longest_retried) run_once(i);
      if (outcomes_[i].fault.empty() && has_a_chance(outcomes_[i].microseconds, best)) {
        finalists.push_back(i);
      }
    }
    if (finalists.empty()) return;
    const int length =
        static_cast<int>(std::clamp<double>(chain_microseconds / best, 1, longest_chain));
    const ExecutableGraph graph(
        bench_.context_, stream_, [&](GraphRecorder& recorder, Frontier frontier) {
          for (size_t i = 0; i < finalists.size(); ++i) {
            frontier = record_chain(recorder, tactics_[finalists[i]], length, 2 * i, frontier);
          }
          return frontier;
        });
    // Long kernels' times vary less than running them again would heat the GPU.
    for (int replay = 0; replay < (best < 3 * chain_microseconds ? replays : 2); ++replay) {
      const std::vector<double> laps = stopwatch_.laps(graph, 2 * finalists.size(), stream_);
      for (size_t i = 0; i < finalists.size(); ++i) {
        double& time = outcomes_[finalists[i]].microseconds;
        time = replay == 0 ? laps[2 * i] / length : std::min(time, laps[2 * i] / length);
      }
    }
  }

  Frontier record_chain(GraphRecorder& recorder, const Tactic& tactic, int length,
                        size_t first_stamp, Frontier frontier) const {
    if (eviction_bytes() > 0) {
      frontier = bench_.instruments_.add_eviction(recorder, start_ + eviction_, eviction_bytes(),
                                                  frontier);
    }
    // An untimed launch brings in the code, and the activations that a producer would leave.
    frontier = stopwatch_.add_stamp(recorder, first_stamp, record(recorder, tactic, 0, frontier));
    for (int copy = 1; copy <= length; ++copy) frontier = record(recorder, tactic, copy, frontier);
    return stopwatch_.add_stamp(recorder, first_stamp + 1, frontier);
  }

  TacticTimer& bench_;
  const CanonicalRegion& canonical_;
  Bucket bucket_;
  const std::vector<Tactic>& tactics_;
  CUstream stream_;
  Stopwatch stopwatch_;
  std::vector<Outcome> outcomes_;

  // The memory starts with the sizes and a slot for each buffer. The rest are offsets into it.
  Address start_ = 0;
  size_t bytes_ = 0;
  std::vector<Place> buffers_;
  std::map<int, Place> expected_;
  std::map<std::pair<int, DType>, Place> converted_;
  size_t totals_ = 0;
  size_t workspace_ = 0;
  size_t eviction_ = 0;
};

TacticTimer::TacticTimer(const Context& context, const Instruments& instruments, bool cold_weights)
    : context_(context),
      instruments_(instruments),
      cold_weights_(cold_weights),
      stream_(make_stream(context)) {}

std::vector<Outcome> TacticTimer::race(const CanonicalRegion& canonical, const Point& point,
                                       const std::vector<Tactic>& tactics) {
  static std::mutex turn;  // Builds on other threads would spoil the times.
  const std::scoped_lock lock(turn);
  Race race(*this, canonical, point, tactics);
  const auto start = std::chrono::steady_clock::now();
  std::vector<Outcome> outcomes = race.run();
  // A long race meets the power limit. The clock must recover, or the next one's times would not
  // compare with these, as a chain's must with its two steps'.
  const auto busy = std::chrono::steady_clock::now() - start;
  if (busy > long_race) std::this_thread::sleep_for(std::min<decltype(busy)>(busy, 5 * long_race));
  return outcomes;
}

Address TacticTimer::reserve(size_t bytes) {
  if (bytes > memory_bytes_) {
    memory_.reset();
    memory_bytes_ = 0;
    memory_ = allocate_memory(context_, bytes, "tuning");
    memory_bytes_ = bytes;
  }
  return address_of(memory_.get());
}

}  // namespace quench::cuda
