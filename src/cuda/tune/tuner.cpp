#include "cuda/tune/tuner.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <set>
#include <span>

#include "base/error.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/libraries/library_tactics.h"
#include "cuda/libraries/padding.h"
#include "cuda/tune/compile_budget.h"
#include "cuda/tune/tactic_timer.h"
#include "cuda/tune/tuning_record.h"

namespace quench::cuda {
namespace {

/// A library must win by this much. Timed in a chain of its own it hides a cost: the generated
/// kernel before it cannot release it early.
constexpr double library_margin_microseconds = 0.3;

/// A generated tactic this fast is not raced against a library. No library call takes under 3 us,
/// and on Hopper, where generated kernels start early, none was seen to win under 13.
double beyond_libraries_microseconds(const Gpu& gpu) { return gpu.has_hopper_kernels() ? 8 : 3; }

/// cuDNN may compile its attention, for 0.4 s and at every load. So that joins the race only where
/// a region takes this long in a run.
constexpr double library_attention_microseconds = 200;

/// A region that is used this often has the tactics of the next effort too, at the default one.
/// They save 1 to 3% of a transformer, whose few distinct regions leave most of the budget unspent.
constexpr int many_uses = 8;

/// No kernel is faster, so no tuning saves this part of its time.
constexpr double launch_microseconds = 0.8;
/// Of the compile budget, where there are other points too.
constexpr double first_point_share = 0.7;

/// Whether a tactic that lost a race might yet win in its place in the model. Its neighbours
/// matter less to a long kernel, and the clock's drift under load more.
bool came_close(double microseconds, double winner) {
  return microseconds < winner + std::min(0.25 * winner + 0.5, 0.04 * winner + 4);
}

/// False at effort 0, and when a switch forces tactics.
bool chooses_freely(const CompileOptions& options, const Resources& resources) {
  return !resources.switches.force_tactic() && options.effort > 0;
}

/// One region at one set of sizes.
struct Job {
  const CanonicalRegion* canonical = nullptr;
  size_t point = 0;
  size_t first_job = 0;  ///< That of the same region at the first point.
  const Library* library = nullptr;
  int uses = 0;  ///< How often it occurs in a run.
  Digest key;
  bool recalled = false;
  bool is_power_limited = false;

  std::vector<Tactic> untried;     ///< Generated tactics, the likeliest first.
  std::vector<Tactic> candidates;  ///< For the next round.
  std::shared_ptr<Tactic> generated;
  std::shared_ptr<Tactic> best;
  std::optional<double> microseconds;                ///< Of `best`.
  std::vector<std::pair<double, Tactic>> finishers;  ///< Generated tactics, with their times.
};

const Tactic* find_named(const std::vector<Tactic>& tactics, const std::string& name) {
  const auto found = std::ranges::find(tactics, name, &Tactic::name);
  return found != tactics.end() ? &*found : nullptr;
}

/// A model that spends a millisecond, and most of its time, in large products meets the power
/// limit.
void mark_power_limited(std::span<Job> jobs) {
  const auto is_large = [](const Job& job) { return job.best && job.best->power_factor; };
  double large = 0;
  double others = 0;
  for (const Job& job : jobs) {
    if (job.canonical->region().is_chain()) continue;
    (is_large(job) ? large : others) += job.uses * job.microseconds.value_or(0);
  }
  for (Job& job : jobs) job.is_power_limited = is_large(job) && large > std::max(others, 1000.0);
}

/// Tunes in rounds. In each, the candidates of all jobs are compiled at once, and then each job's
/// race the winner so far.
class Tuner {
 public:
  Tuner(const TuningRequest& request, Resources& resources, KernelStore& kernels)
      : request_(request),
        options_(request.options),
        resources_(resources),
        context_(resources.context),
        switches_(resources.switches),
        kernels_(kernels),
        cold_weights_(context_.evicts_weights(request.weight_bytes)),
        chooses_freely_(chooses_freely(options_, resources)),
        cache_(chooses_freely_ ? options_.cache : nullptr),
        budget_(compile_budget(chooses_freely_ ? options_.effort : INT32_MAX)) {}

  std::vector<std::vector<Choice>> run() {
    const std::vector<std::vector<size_t>> job_numbers = list_jobs();
    for_each_job("generate", &Tuner::list_generated);
    for_each_job("recall", &Tuner::recall);

    const auto others = std::ranges::find_if(jobs_, [](const Job& job) { return job.point > 0; });
    tune_generated({jobs_.begin(), others}, others == jobs_.end() ? 1 : first_point_share);
    tune_generated({others, jobs_.end()}, 1);

    for_each_job("plan libraries", &Tuner::list_library);
    play_round(jobs_);
    pad_libraries();
    for_each_job("load libraries", &Tuner::count_library_launches);
    options_.log(Severity::verbose, "{} distinct regions, {} of them known from the cache",
                 jobs_.size(), std::ranges::count(jobs_, true, &Job::recalled));

    std::vector<Choice> distinct;
    for (const Job& job : jobs_) {
      distinct.push_back({job.best, job.generated, job.microseconds, job.key, rivals_of(job)});
    }
    std::vector<std::vector<Choice>> choices;
    for (const std::vector<size_t>& numbers : job_numbers) {
      choices.emplace_back();
      for (const size_t number : numbers) choices.back().push_back(distinct[number]);
    }
    return choices;
  }

 private:
  // Jobs.

  /// Gives the job of each point and region.
  std::vector<std::vector<size_t>> list_jobs() {
    std::map<std::string, size_t> known;
    std::vector<std::vector<size_t>> numbers(request_.points.size());
    for (size_t point = 0; point < numbers.size(); ++point) {
      for (size_t i = 0; i < request_.regions.size(); ++i) {
        const CanonicalRegion& canonical = request_.regions[i];
        const auto [entry, is_new] = known.emplace(identity(canonical, point), jobs_.size());
        numbers[point].push_back(entry->second);
        if (is_new) jobs_.push_back({&canonical, point, numbers[0][i], library_for(canonical)});
        Job& job = jobs_[entry->second];
        if (job.point == point) ++job.uses;
      }
    }
    return numbers;
  }

  std::string identity(const CanonicalRegion& canonical, size_t point) const {
    std::string text = canonical.text;
    for (const int id : canonical.symbols) {
      text += fmt::format("\ns{}={}", id, request_.points[point][id]);
    }
    return text;
  }

  const Point& point_of(const Job& job) const { return request_.points[job.point]; }

  int effort_for(const Job& job) const {
    return options_.effort == 3 && job.uses >= many_uses ? 4 : options_.effort;
  }

  const Library* library_for(const CanonicalRegion& canonical) const {
    if (!chooses_freely_ && switches_.tactic_prefix.empty()) return nullptr;
    return request_.libraries.library_for(canonical.region().task, options_.log);
  }

  size_t workspace_of(const Job& job, const Tactic& tactic) const {
    return tactic.workspace_bytes(Bucket::exactly(point_of(job)));
  }

  void for_each_job(std::string_view phase, void (Tuner::*stage)(Job&) const) {
    for_each_in_parallel(context_, options_, phase, jobs_.size(),
                         [&](size_t i) { (this->*stage)(jobs_[i]); });
    log_duration(phase);
  }

  void log_duration(std::string_view phase) {
    const auto start = std::exchange(phase_start_, std::chrono::steady_clock::now());
    const double seconds = std::chrono::duration<double>(phase_start_ - start).count();
    if (seconds >= 0.01) options_.log(Severity::verbose, "{}: {:.2f} s", phase, seconds);
  }

  bool has_forced_name(const Tactic& tactic) const {
    return tactic.name.starts_with(switches_.tactic_prefix);
  }

  void apply_switches(std::vector<Tactic>& tactics) const {
    const auto is_forced = [&](const Tactic& tactic) { return has_forced_name(tactic); };
    if (std::ranges::any_of(tactics, is_forced)) std::erase_if(tactics, std::not_fn(is_forced));
    if (switches_.tactic_turn && !tactics.empty()) {
      tactics = {tactics[*switches_.tactic_turn % tactics.size()]};
    }
  }

  // Generated tactics.

  void list_generated(Job& job) const {
    if (list_only_recorded(job)) return;
    const CanonicalRegion& canonical = *job.canonical;
    size_t least = SIZE_MAX;
    for (KernelTactic& tactic : kernel_tactics({canonical.schedule, canonical.region(),
                                                context_.gpu, point_of(job), effort_for(job)})) {
      job.untried.push_back(Tactic::of(std::move(tactic)));
      least = std::min(least, workspace_of(job, job.untried.back()));
    }
    // If no tactic is within the limit, the most frugal ones stay.
    if (least > options_.workspace_limit && !job.untried.empty()) {
      options_.log(Severity::warning,
                   "a {} step cannot do with less than {} bytes of workspace, and so exceeds the "
                   "limit of {}",
                   canonical.region().kind, least, options_.workspace_limit);
    }
    std::erase_if(job.untried, [&](const Tactic& tactic) {
      return workspace_of(job, tactic) > std::max(options_.workspace_limit, least);
    });
    apply_switches(job.untried);
    if (options_.effort == 0 && job.untried.size() > 1) job.untried.resize(1);
    job.key = key_of(job);
    if (cache_ == nullptr) return;
    // For the plan alone: in the folder it would outlive changes to the generators.
    cache_->preload(
        {{{Cache::Kind::tactic, shortcut_to(job)}, Bytes::copy_of(&job.key, sizeof job.key)}});
  }

  /// A first round shows where the time goes. The second spends `share` of the budget there.
  void tune_generated(std::span<Job> jobs, double share) {
    for (Job& job : jobs) enter_first_candidate(job);
    play_round(jobs);

    mark_power_limited(jobs);
    std::vector<Bid> bids;
    for (const Job& job : jobs) bids.push_back(bid_of(job));
    const std::vector<size_t> granted = share_budget(bids, budget_ * share);
    for (size_t i = 0; i < jobs.size(); ++i) {
      Job& job = jobs[i];
      job.candidates = std::exchange(job.untried, {});
      if (job.generated) job.candidates.resize(granted[i]);  // Else the first one has failed.
    }
    play_round(jobs);
    for (Job& job : jobs) {
      // A chain's two steps can run in its place.
      if (!job.generated && job.canonical->region().is_chain()) select_everywhere(job, {});
      if (job.generated) continue;
      fail("internal error: no tactic works for this region. Please report this\n{}",
           job.canonical->text);
    }
  }

  /// At a later point that is the first point's winner, which costs nothing to compile.
  void enter_first_candidate(Job& job) const {
    if (job.recalled || job.untried.empty()) {
      job.untried.clear();
      return;
    }
    const Tactic* first = &job.untried.front();
    if (job.point > 0 && chooses_freely_) {
      const Tactic& winner = *jobs_[job.first_job].generated;
      if (const Tactic* same = find_named(job.untried, winner.name)) {
        first = same;
      } else if (!winner.calls.empty() && workspace_of(job, winner) <= options_.workspace_limit) {
        first = &winner;
      }
    }
    job.candidates = {*first};
    std::erase_if(job.untried,
                  [&](const Tactic& tactic) { return tactic.name == job.candidates[0].name; });
    if (options_.tunes) return;
    job.untried.clear();
    job.library = nullptr;
  }

  double cost_of(const Job& job, const Tactic& tactic) const {
    const bool loops = std::holds_alternative<std::monostate>(job.canonical->region().task);
    const auto is_new = [&](const std::string* source) { return !kernels_.has(*source); };
    return static_cast<double>(std::ranges::count_if(tactic.sources(), is_new)) *
           (loops ? loop_kernel_cost : 1);
  }

  Bid bid_of(const Job& job) const {
    Bid bid = {job.uses * std::max(job.microseconds.value_or(0) - launch_microseconds, 0.0)};
    for (const Tactic& tactic : job.untried) bid.costs.push_back(cost_of(job, tactic));
    return bid;
  }

  // Library tactics.

  std::vector<Tactic> plan_library(const Job& job, std::string_view name = {}) const {
    try {
      return library_tactics(*job.library, *job.canonical, point_of(job), context_.gpu,
                             {options_.effort, options_.workspace_limit, name});
    } catch (const Error& error) {
      options_.log(Severity::warning, "{}. Quench's own kernels take its place", error.what());
      return {};
    }
  }

  void list_library(Job& job) const {
    if (job.recalled || job.library == nullptr) return;
    if (chooses_freely_ && job.microseconds < beyond_libraries_microseconds(context_.gpu)) return;
    if (chooses_freely_ && std::holds_alternative<AttentionTask>(job.canonical->region().task) &&
        job.uses * job.microseconds.value_or(0) < library_attention_microseconds) {
      return;
    }
    job.candidates = plan_library(job);
    std::erase_if(job.candidates, [&](const Tactic& tactic) {
      return !has_forced_name(tactic) || workspace_of(job, tactic) > options_.workspace_limit;
    });
    apply_switches(job.candidates);
    if (!chooses_freely_ && !job.candidates.empty()) job.best.reset();
  }

  void plan_padding(Job& job) const {
    if (!job.best || !job.best->calls_library()) return;
    if (!chooses_freely_) job.best->lead = INT32_MAX;
    for (const auto& [microseconds, tactic] : job.finishers) {
      if (!chooses_freely_ || tactic.name != job.generated->name) continue;
      job.best->lead = static_cast<int>(100 * microseconds / job.microseconds.value_or(1)) - 100;
    }
    add_padded_tactics(*job.best, *job.library, *job.canonical, request_.points, job.point,
                       context_.gpu, {options_.effort, options_.workspace_limit});
  }

  void pad_libraries() {
    for_each_job("pad libraries", &Tuner::plan_padding);
    std::vector<const std::string*> sources;
    for (const Job& job : jobs_) {
      if (job.best) std::ranges::copy(job.best->sources(), std::back_inserter(sources));
    }
    kernels_.load(sources);
    for (const Job& job : jobs_) {
      if (job.best) job.best->link(kernels_);
    }
  }

  void count_library_launches(Job& job) const {
    if (!job.best) job.best = job.generated;
    if (!job.best->calls_library()) return;
    std::set<Tactic*> tactics = {job.best.get()};
    for (const auto& [rows, padded] : job.best->padded) tactics.insert(padded.get());
    for (Tactic* tactic : tactics) count_launches_of(job, *tactic);
  }

  /// Capturing the call also has the library load its kernels, which would stall the first run.
  void count_launches_of(const Job& job, Tactic& tactic) const {
    // Nothing runs, so any distinct addresses will do.
    const size_t buffers = job.canonical->buffers.size() + tactic.buffers.size();
    const DeviceMemory memory =
        allocate_memory(context_, (buffers + 1) * buffer_alignment, "tuning");
    Addresses addresses = {.scratch = address_of(memory.get()),
                           .parameters = job.canonical->schedule.parameters};
    for (size_t i = 1; i <= buffers; ++i) {
      addresses.buffers.push_back(addresses.scratch + i * buffer_alignment);
    }
    const Bucket bucket = Bucket::exactly(point_of(job));
    const Owned<CUgraph> graph = capture_graph(
        context_, make_stream(context_).get(), [&](GraphRecorder& recorder, const Frontier& start) {
          return tactic.record(recorder, bucket, addresses, start);
        });
    tactic.library_launches = node_count(graph.get()) - tactic.launch_count(bucket);
  }

  // Rounds.

  void play_round(std::span<Job> jobs) {
    std::vector<const std::string*> sources;
    for (const Job& job : jobs) {
      for (const Tactic& tactic : job.candidates) {
        std::ranges::copy(tactic.sources(), std::back_inserter(sources));
        budget_ -= cost_of(job, tactic);
      }
    }
    log_duration(fmt::format("compile {} kernels", kernels_.load(sources)));
    int done = 0;
    for (Job& job : jobs) {
      choose(job, link_candidates(job));
      if (options_.progress) options_.progress("tune", ++done, static_cast<int>(jobs.size()));
    }
    log_duration("tune");
  }

  std::vector<Tactic> link_candidates(Job& job) const {
    std::vector<Tactic> linked;
    for (Tactic& tactic : std::exchange(job.candidates, {})) {
      try {
        tactic.link(kernels_);
        linked.push_back(std::move(tactic));
      } catch (const Error& error) {
        report_drop(job, tactic, error.what());
      }
    }
    return linked;
  }

  void report_drop(const Job& job, const Tactic& tactic, std::string_view reason) const {
    options_.log(Severity::warning, "dropping the tactic \"{}\" for a {} region: {}", tactic.name,
                 job.canonical->region().kind, reason);
  }

  static void select_everywhere(Job& job, const Tactic& tactic) {
    job.best = std::make_shared<Tactic>(tactic);
    if (!tactic.calls_library()) job.generated = job.best;
  }

  void choose(Job& job, std::vector<Tactic> candidates) {
    if (candidates.empty()) return;
    if (job.best) candidates.insert(candidates.begin(), *job.best);
    const bool awaits_rivals = chooses_freely_ && (!job.untried.empty() || job.library != nullptr);
    if (job.recalled || (candidates.size() == 1 && !awaits_rivals)) {
      for (const Tactic& tactic : candidates) select_everywhere(job, tactic);
    } else {
      race(job, candidates);
    }
  }

  void race(Job& job, const std::vector<Tactic>& candidates) {
    if (!timer_) timer_.emplace(context_, resources_.instruments(), cold_weights_);
    const std::vector<Outcome> outcomes = timer_->race(*job.canonical, point_of(job), candidates);
    const auto cost = [&](size_t i) {
      const double factor = job.is_power_limited ? candidates[i].power_factor.value_or(1) : 1;
      return outcomes[i].microseconds * factor +
             (candidates[i].calls_library() ? library_margin_microseconds : 0);
    };
    size_t winner = 0;
    std::string times;
    for (size_t i = 0; i < candidates.size(); ++i) {
      if (!outcomes[i].fault.empty()) report_drop(job, candidates[i], outcomes[i].fault);
      if (cost(i) < cost(winner)) winner = i;
      const auto is_again = [&](const auto& known) {
        return known.second.name == candidates[i].name;
      };
      std::erase_if(job.finishers, is_again);
      if (outcomes[i].fault.empty() && !candidates[i].calls_library()) {
        job.finishers.emplace_back(outcomes[i].microseconds, candidates[i]);
      }
      times += fmt::format("\n  {:9.2f} us  {}", outcomes[i].microseconds, candidates[i].name);
    }
    if (candidates.size() > 1) {
      const Region& region = job.canonical->region();
      options_.log(Severity::verbose, "{} {} x {}, used {} times:{}", region.kind,
                   region.body.rows.evaluate(point_of(job)),
                   region.body.columns.evaluate(point_of(job)), job.uses, times);
    }
    if (!outcomes[winner].fault.empty()) return;
    job.microseconds = outcomes[winner].microseconds;
    select_everywhere(job, candidates[winner]);
  }

  std::vector<std::shared_ptr<const Tactic>> rivals_of(const Job& job) const {
    // There the clock swings by more than the neighbours matter.
    if (job.is_power_limited && job.microseconds > 25) return {};
    std::vector<std::shared_ptr<const Tactic>> rivals;
    if (!chooses_freely_ && job.best->calls_library()) return rivals;
    for (const auto& [microseconds, tactic] : job.finishers) {
      if (!came_close(microseconds, job.microseconds.value_or(0)) ||
          workspace_of(job, tactic) > workspace_of(job, *job.best)) {
        continue;
      }
      if (tactic.name != job.best->name) rivals.push_back(std::make_shared<Tactic>(tactic));
      if (tactic.may_crowd(context_.gpu, Bucket::exactly(point_of(job)))) {
        rivals.push_back(std::make_shared<Tactic>(tactic.spread_over(context_.gpu)));
      }
    }
    return rivals;
  }

  // The cache.

  /// Leaves out the library's version: a record stands while the library offers that name.
  std::string circumstances_of(const Job& job) const {
    return fmt::format("{} x{}, effort {}, workspace {}, cold {}, library {}\n{}\n{}",
                       context_.name, context_.gpu.multiprocessors, options_.effort,
                       options_.workspace_limit, cold_weights_, job.library != nullptr,
                       identity(*job.canonical, job.point), identity(*job.canonical, 0));
  }

  /// Under this a plan keeps the job's key, which takes the sources of all candidates to compute.
  Digest shortcut_to(const Job& job) const {
    return digest_of(fmt::format("{} {}\n{}", QUENCH_VERSION, kernel_key("", context_.gpu).hex(),
                                 circumstances_of(job)));
  }

  /// Writes just the tactic that a plan of this release has chosen, if there is one.
  bool list_only_recorded(Job& job) const {
    if (cache_ == nullptr) return false;
    const auto find = [&](const Digest& key) {
      return cache_->find(Cache::Kind::tactic, key).value_or(Bytes());
    };
    const Bytes key = find(shortcut_to(job));
    if (key.size() != sizeof job.key) return false;
    std::memcpy(static_cast<void*>(&job.key), key.data(), key.size());
    const std::optional<TuningRecord> record = TuningRecord::parse(find(job.key).text());
    if (!record) return false;
    const CanonicalRegion& canonical = *job.canonical;
    for (const size_t point : {job.point, size_t{0}}) {
      for (KernelTactic& written :
           kernel_tactics({canonical.schedule, canonical.region(), context_.gpu,
                           request_.points[point], effort_for(job), record->generated})) {
        Tactic tactic = Tactic::of(std::move(written));
        if (tactic.name != record->generated && tactic.spread_name() != record->generated) continue;
        job.untried.push_back(std::move(tactic));
        return true;
      }
    }
    return false;
  }

  Digest key_of(const Job& job) const {
    std::string text = circumstances_of(job);
    for (const Tactic& tactic : job.untried) {
      text += '\n' + tactic.name;
      for (const std::string* source : tactic.sources()) {
        text += ' ' + kernel_key(*source, context_.gpu).hex();
      }
    }
    return digest_of(text);
  }

  /// Enters the record's generated tactic, and then its library tactic if it has one.
  void recall(Job& job) const {
    if (cache_ == nullptr) return;
    const Bytes entry = cache_->find(Cache::Kind::tactic, job.key).value_or(Bytes());
    const std::optional<TuningRecord> record = TuningRecord::parse(entry.text());
    if (!record) return;
    std::optional<Tactic> generated = generated_tactic(job, record->generated);
    if (!generated) return;
    if (record->best != record->generated) {
      if (job.library != nullptr) job.candidates = plan_library(job, record->best);
      if (job.candidates.empty()) {
        return options_.log(Severity::verbose, "the library no longer offers \"{}\"", record->best);
      }
      job.candidates.front().lead = record->lead;
    }
    job.candidates.insert(job.candidates.begin(), *std::move(generated));
    job.microseconds = record->microseconds;
    job.recalled = true;
  }

  std::optional<Tactic> generated_tactic(const Job& job, std::string_view name) const {
    for (const Job* owner : {&job, &jobs_[job.first_job]}) {
      for (const Tactic& tactic : owner->untried) {
        if (tactic.name == name) return tactic;
        if (tactic.spread_name() == name) return tactic.spread_over(context_.gpu);
      }
    }
    return std::nullopt;
  }

  const TuningRequest& request_;
  const CompileOptions& options_;
  Resources& resources_;
  const Context& context_;
  const Switches& switches_;
  KernelStore& kernels_;
  bool cold_weights_;
  bool chooses_freely_;
  Cache* cache_;  ///< For verdicts; may be null.
  double budget_;
  std::vector<Job> jobs_;  ///< In the order of their points.
  std::optional<TacticTimer> timer_;
  std::chrono::steady_clock::time_point phase_start_ = std::chrono::steady_clock::now();
};

}  // namespace

std::vector<std::vector<Choice>> tune(const TuningRequest& request, Resources& resources,
                                      KernelStore& kernels) {
  return Tuner(request, resources, kernels).run();
}

void remember(const std::vector<Choice>& choices, const CompileOptions& options,
              const Resources& resources, KernelStore& kernels) {
  for (const Choice& choice : choices) {
    for (const Tactic* tactic : {choice.generated.get(), choice.best.get()}) {
      for (const std::string* source : tactic->sources()) kernels.keep(*source);
    }
    if (options.cache != nullptr && choice.microseconds && chooses_freely(options, resources)) {
      const TuningRecord record = {choice.generated->name, choice.best->name, *choice.microseconds,
                                   choice.best->lead};
      options.cache->store(Cache::Kind::tactic, choice.key, Bytes::copy_of(record.text()));
    }
  }
}

}  // namespace quench::cuda
