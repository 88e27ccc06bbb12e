#include "cuda/tuner.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <sstream>

#include "base/error.h"
#include "cuda/libraries/library_tactics.h"
#include "cuda/nvrtc.h"
#include "cuda/workbench.h"

namespace quench::cuda {
namespace {

/// A library must win by this much. Timed in a chain of its own it hides a cost: the generated
/// kernel before it cannot release it early. And it serves only one size.
constexpr double library_margin_microseconds = 0.3;

/// A generated tactic this fast is not raced against a library. No library call takes under 3 us,
/// and on Hopper, where generated kernels start early, none was seen to win under 13.
double beyond_libraries_microseconds(const Gpu& gpu) { return gpu.has_hopper_kernels() ? 8 : 3; }

/// One region at one set of sizes.
struct Job {
  const LoneRegion* lone = nullptr;
  const Point* point = nullptr;
  const Library* library = nullptr;
  std::vector<Tactic> candidates;  ///< Those of the current round.
  std::shared_ptr<Tactic> generated;
  std::shared_ptr<Tactic> best;
  std::optional<double> microseconds;
  Digest key;
  bool recalled = false;
  std::vector<Tactic> recalled_library;  ///< The library tactic that the cache names, if any.
};

class Tuner {
 public:
  Tuner(const TuningRequest& request, Resources& resources, KernelStore& kernels)
      : request_(request),
        options_(request.options),
        resources_(resources),
        context_(resources.context),
        switches_(resources.switches),
        kernels_(kernels),
        // Activations need room too, and the halves of a large GPU's cache repeat each other.
        cold_weights_(request.weight_bytes > context_.l2_bytes / 2),
        cache_(switches_.force_tactic() || options_.effort == 0 ? nullptr : options_.cache) {}

  std::vector<std::vector<Choice>> run() {
    const std::vector<std::vector<size_t>> job_numbers = list_jobs();
    for_each_job("generate", &Tuner::list_generated);
    play_round("tune", &Tuner::choose_generated);
    for_each_job("plan libraries", &Tuner::list_library);
    play_round("tune libraries", &Tuner::choose_library);
    for_each_job("load libraries", &Tuner::count_library_launches);
    for (const Job& job : jobs_) keep(job);
    options_.log(Severity::verbose, "{} distinct regions, {} of them known from the cache",
                 jobs_.size(), std::ranges::count(jobs_, true, &Job::recalled));

    std::vector<std::vector<Choice>> choices;
    for (const std::vector<size_t>& numbers : job_numbers) {
      choices.emplace_back();
      for (const size_t number : numbers) {
        const Job& job = jobs_[number];
        choices.back().push_back(
            {job.best, job.generated, job.microseconds.value_or(Choice().microseconds), job.key});
      }
    }
    return choices;
  }

 private:
  using Stage = void (Tuner::*)(Job&);

  /// Gives the job of each point and region.
  std::vector<std::vector<size_t>> list_jobs() {
    std::map<std::string, size_t> known;
    std::vector<std::vector<size_t>> numbers;
    for (const Point& point : request_.points) {
      numbers.emplace_back();
      for (const LoneRegion& lone : request_.regions) {
        const auto [entry, is_new] = known.emplace(identity(lone, point), jobs_.size());
        if (is_new) jobs_.push_back({&lone, &point, library_for(lone)});
        numbers.back().push_back(entry->second);
      }
    }
    return numbers;
  }

  static std::string identity(const LoneRegion& lone, const Point& point) {
    std::string text = lone.text;
    for (const int id : lone.symbols) text += fmt::format("\ns{}={}", id, point[id]);
    return text;
  }

  const Library* library_for(const LoneRegion& lone) const {
    const bool wanted =
        switches_.force_tactic() ? !switches_.tactic_prefix.empty() : options_.effort > 0;
    return wanted ? resources_.library_for(lone.region().task, options_.log) : nullptr;
  }

  void for_each_job(std::string_view phase, Stage stage) {
    for_each_in_parallel(context_, options_, phase, jobs_.size(),
                         [&](size_t i) { (this->*stage)(jobs_[i]); });
    log_duration(phase);
  }

  /// Compiles every job's candidates, and lets `choose` pick among those that compiled.
  void play_round(std::string_view phase, Stage choose) {
    std::vector<const std::string*> sources;
    for (const Job& job : jobs_) {
      for (const Tactic& tactic : job.candidates) {
        std::ranges::copy(tactic.sources(), std::back_inserter(sources));
      }
    }
    kernels_.load(sources);
    log_duration(fmt::format("compile {} kernels", sources.size()));
    int done = 0;
    for (Job& job : jobs_) {
      link_candidates(job);
      (this->*choose)(job);
      job.candidates.clear();
      if (options_.progress) options_.progress(phase, ++done, static_cast<int>(jobs_.size()));
    }
    workbench_.reset();
    log_duration(phase);
  }

  void log_duration(std::string_view phase) {
    const auto start = std::exchange(phase_start_, std::chrono::steady_clock::now());
    options_.log(Severity::verbose, "{}: {:.2f} s", phase,
                 std::chrono::duration<double>(phase_start_ - start).count());
  }

  void link_candidates(Job& job) const {
    std::vector<Tactic> linked;
    for (Tactic& tactic : job.candidates) {
      try {
        tactic.link(kernels_);
        linked.push_back(std::move(tactic));
      } catch (const Error& error) {
        report_drop(job, tactic, error.what());
      }
    }
    job.candidates = std::move(linked);
  }

  void report_drop(const Job& job, const Tactic& tactic, std::string_view reason) const {
    options_.log(Severity::warning, "dropping the tactic \"{}\" for a {} region: {}", tactic.name,
                 job.lone->region().kind, reason);
  }

  // The first round: generated kernels.

  void list_generated(Job& job) {
    const LoneRegion& lone = *job.lone;
    for (KernelTactic& tactic : kernel_tactics(
             {lone.schedule, lone.region(), context_.gpu, *job.point, options_.effort})) {
      job.candidates.push_back(Tactic::of(std::move(tactic)));
    }
    respect_workspace_limit(job);
    job.key = key_of(job);
    if (recall(job)) return;
    apply_switches(job.candidates);
    if (options_.effort == 0) job.candidates.resize(1);
  }

  /// If no tactic is within the limit, the most frugal ones stay.
  void respect_workspace_limit(Job& job) const {
    const Bucket bucket = Bucket::exactly(*job.point);
    size_t least = SIZE_MAX;
    for (const Tactic& tactic : job.candidates) {
      least = std::min(least, tactic.workspace_bytes(bucket));
    }
    const size_t limit =
        job.generated ? options_.workspace_limit : std::max(options_.workspace_limit, least);
    std::erase_if(job.candidates,
                  [&](const Tactic& tactic) { return tactic.workspace_bytes(bucket) > limit; });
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

  void choose_generated(Job& job) {
    const bool meets_library = job.library != nullptr && !job.recalled && !switches_.force_tactic();
    job.generated = job.best = choose(job, /*must_time=*/meets_library);
    if (!job.best) {
      fail("internal error: no tactic works for this region. Please report this\n{}",
           job.lone->text);
    }
  }

  // The second round: libraries against the first round's winner.

  std::vector<Tactic> plan_library(const Job& job, std::string_view name = {}) const {
    try {
      return library_tactics(*job.library, *job.lone, *job.point, context_.gpu,
                             {options_.effort, options_.workspace_limit, name});
    } catch (const Error& error) {
      options_.log(Severity::warning, "{}. Quench's own kernels take its place", error.what());
      return {};
    }
  }

  void list_library(Job& job) {
    if (job.recalled) {
      job.candidates = std::move(job.recalled_library);
      return;
    }
    if (job.library == nullptr) return;
    const bool forced = switches_.force_tactic();
    if (!forced && job.microseconds < beyond_libraries_microseconds(context_.gpu)) return;
    job.candidates = plan_library(job);
    respect_workspace_limit(job);
    std::erase_if(job.candidates, [&](const Tactic& tactic) { return !has_forced_name(tactic); });
    apply_switches(job.candidates);
    if (!forced && !job.candidates.empty()) {
      job.candidates.insert(job.candidates.begin(), *job.generated);
    }
  }

  void choose_library(Job& job) {
    const std::shared_ptr<Tactic> winner = choose(job, /*must_time=*/false);
    if (winner && winner->calls_library()) job.best = winner;
  }

  /// Capturing the call also has the library load its kernels, which would stall the first run.
  void count_library_launches(Job& job) {
    Tactic& tactic = *job.best;
    if (!tactic.calls_library()) return;
    // Nothing runs, so any distinct addresses will do.
    const size_t buffers = job.lone->buffers.size() + tactic.buffers.size();
    const DeviceMemory memory =
        allocate_memory(context_, (buffers + 1) * buffer_alignment, "tuning");
    Addresses addresses = {.scratch = address_of(memory.get())};
    for (size_t i = 1; i <= buffers; ++i) {
      addresses.buffers.push_back(addresses.scratch + i * buffer_alignment);
    }
    const Bucket bucket = Bucket::exactly(*job.point);
    const Owned<CUgraph> graph = capture_graph(
        context_, make_stream(context_).get(), [&](GraphRecorder& recorder, const Frontier& start) {
          return tactic.record(recorder, bucket, addresses, start);
        });
    tactic.library_launches = node_count(graph.get()) - tactic.launch_count(bucket);
  }

  // Timing.

  /// The fastest candidate that is right, or null.
  std::shared_ptr<Tactic> choose(Job& job, bool must_time) {
    std::vector<Tactic>& candidates = job.candidates;
    if (candidates.empty()) return nullptr;
    if (candidates.size() == 1 && !must_time) return std::make_shared<Tactic>(candidates.front());

    if (!workbench_) workbench_.emplace(context_, resources_.instruments(), cold_weights_);
    const std::vector<Outcome> outcomes = workbench_->race(*job.lone, *job.point, candidates);
    const auto cost = [&](size_t i) {
      return outcomes[i].microseconds +
             (candidates[i].calls_library() ? library_margin_microseconds : 0);
    };
    size_t winner = 0;
    std::string times;
    for (size_t i = 0; i < candidates.size(); ++i) {
      if (!outcomes[i].fault.empty()) report_drop(job, candidates[i], outcomes[i].fault);
      if (cost(i) < cost(winner)) winner = i;
      times += fmt::format("\n  {:9.2f} us  {}", outcomes[i].microseconds, candidates[i].name);
    }
    const Body& body = job.lone->region().body;
    options_.log(Severity::verbose, "{} {} x {}:{}", job.lone->region().kind,
                 body.rows.evaluate(*job.point), body.columns.evaluate(*job.point), times);
    if (!outcomes[winner].fault.empty()) return nullptr;
    job.microseconds = outcomes[winner].microseconds;
    return std::make_shared<Tactic>(candidates[winner]);
  }

  // The cache. An entry has three lines: the generated tactic, the best one, and its nanoseconds.
  // A library's version is not in the key: a choice stands while the library offers that name.

  Digest key_of(const Job& job) const {
    std::string text =
        fmt::format("{} x{}, effort {}, workspace {}, cold {}, library {}\n{}", context_.name,
                    context_.gpu.multiprocessors, options_.effort, options_.workspace_limit,
                    cold_weights_, job.library != nullptr, identity(*job.lone, *job.point));
    for (const Tactic& tactic : job.candidates) {
      text += '\n' + tactic.name;
      for (const std::string* source : tactic.sources()) {
        text += ' ' + kernel_key(*source, context_.gpu).hex();
      }
    }
    return digest_of(text);
  }

  bool recall(Job& job) const {
    const auto entry =
        cache_ != nullptr ? cache_->find(Cache::Kind::tactic, job.key) : std::nullopt;
    if (!entry) return false;
    std::istringstream lines{std::string(entry->text())};
    std::string generated;
    std::string best;
    uint32_t nanoseconds = 0;
    if (!std::getline(lines, generated) || !std::getline(lines, best) || !(lines >> nanoseconds)) {
      return false;
    }
    const auto found = std::ranges::find(job.candidates, generated, &Tactic::name);
    if (found == job.candidates.end()) return false;
    if (best != generated) {
      if (job.library == nullptr || best.empty()) return false;
      job.recalled_library = plan_library(job, best);
      if (job.recalled_library.empty()) return false;
      job.recalled_library.resize(1);
    }
    job.candidates = {*found};
    job.microseconds = nanoseconds / 1000.0;
    job.recalled = true;
    return true;
  }

  void keep(const Job& job) const {
    for (const Tactic* tactic : {job.generated.get(), job.best.get()}) {
      for (const std::string* source : tactic->sources()) kernels_.keep(*source);
    }
    if (cache_ == nullptr || !job.microseconds) return;
    const std::string entry = fmt::format("{}\n{}\n{:.0f}\n", job.generated->name, job.best->name,
                                          *job.microseconds * 1000);
    cache_->store(Cache::Kind::tactic, job.key, Bytes::copy_of(entry));
  }

  const TuningRequest& request_;
  const CompileOptions& options_;
  Resources& resources_;
  const Context& context_;
  const Switches& switches_;
  KernelStore& kernels_;
  bool cold_weights_;
  Cache* cache_;  ///< For choices; null when they are not measured.
  std::vector<Job> jobs_;
  std::optional<Workbench> workbench_;
  std::chrono::steady_clock::time_point phase_start_ = std::chrono::steady_clock::now();
};

}  // namespace

std::vector<std::vector<Choice>> tune(const TuningRequest& request, Resources& resources,
                                      KernelStore& kernels) {
  return Tuner(request, resources, kernels).run();
}

}  // namespace quench::cuda
