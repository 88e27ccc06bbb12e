// The builder, with its configs, profiles and timing caches.

#include "tensorrt/builder.h"

#include <array>
#include <map>

#include "nvinfer/objects.h"
#include "tensorrt/calibration.h"
#include "tensorrt/progress.h"

namespace quench::nvinfer {
namespace {

/// Its three corners are set one by one, and so are checked only when it is used.
class ProfileHandle final : public nv::IOptimizationProfile,
                            public std::enable_shared_from_this<ProfileHandle> {
 public:
  explicit ProfileHandle(Reporter reporter) : log_(std::move(reporter)) {}

  bool setDimensions64(const char* input, nv::OptProfileSelector corner,
                       const nv::Dims64& dims) noexcept override {
    return log_.succeeds([&] { corner_of(shapes_, input, corner) = from_nv(dims); });
  }
  nv::Dims64 getDimensions64(const char* input,
                             nv::OptProfileSelector corner) const noexcept override {
    return log_.attempt(invalid_dims, [&] {
      const auto found = shapes_.find(given(input, "the input's name"));
      const auto shape =
          found != shapes_.end() ? found->second.at(static_cast<size_t>(corner)) : std::nullopt;
      return shape ? to_nv(*shape) : invalid_dims;
    });
  }
  bool setShapeValuesV2(const char* input, nv::OptProfileSelector corner, const int64_t* values,
                        int32_t count) noexcept override {
    return set_values(input, corner, values, count);
  }
  bool setShapeValues(const char* input, nv::OptProfileSelector corner, const int32_t* values,
                      int32_t count) noexcept override {
    return set_values(input, corner, values, count);
  }
  bool isValid() const noexcept override {
    return log_.succeeds([&] { checked(); });
  }

  tensorrt::OptimizationProfile checked() const {
    const auto range = [](const std::string& input, const Corners& all) -> ShapeRange {
      if (all[0] && all[1] && all[2]) return {*all[0], *all[1], *all[2]};
      fail("the profile of \"{}\" is incomplete. Set all of kMIN, kOPT and kMAX", input);
    };
    tensorrt::OptimizationProfile profile;
    for (const auto& [input, all] : shapes_) profile.set_shape(input, range(input, all));
    for (const auto& [input, all] : values_) profile.set_values(input, range(input, all));
    return profile;
  }

 private:
  using Corners = std::array<std::optional<Dims>, 3>;
  using Inputs = std::map<std::string, Corners>;

  static std::optional<Dims>& corner_of(Inputs& inputs, const char* input,
                                        nv::OptProfileSelector corner) {
    return inputs[given(input, "the input's name")].at(static_cast<size_t>(corner));
  }

  template <typename Integer>
  bool set_values(const char* input, nv::OptProfileSelector corner, const Integer* values,
                  int32_t count) {
    return log_.succeeds([&] {
      if (count > 0) check_given(values, "the list of values");
      corner_of(values_, input, corner) = Dims(values, values + std::max(count, 0));
    });
  }

  Reporter log_;
  Inputs shapes_;
  Inputs values_;
};

class TimingCacheHandle final : public nv::ITimingCache {
 public:
  TimingCacheHandle(Reporter reporter, TimingCache content)
      : cache(std::move(content)), log_(std::move(reporter)) {}
  static const TimingCache& of(const nv::ITimingCache& handle) {
    return static_cast<const TimingCacheHandle*>(given(&handle, "the timing cache"))->cache;
  }

  nv::IHostMemory* serialize() const noexcept override {
    return log_.make([&] { return new_host_memory(cache.serialize()); });
  }
  bool combine(const nv::ITimingCache& other, bool /*ignore_mismatch*/) noexcept override {
    return log_.succeeds([&] { cache.merge(of(other)); });
  }
  bool reset() noexcept override {
    return log_.succeeds([&] { cache = {}; });
  }

  TimingCache cache;

 private:
  Reporter log_;
};

class ConfigHandle final : public nv::IBuilderConfig {
 public:
  explicit ConfigHandle(Reporter reporter) : log_(std::move(reporter)) {}
  const nv::quench_abi::Options& options() const { return mOptions; }

  void reset() noexcept override {
    mOptions = {};
    profiles_.clear();
    calibration_profile_.reset();
    timing_cache_.reset();
  }
  int32_t addOptimizationProfile(const nv::IOptimizationProfile* profile) noexcept override {
    return log_.attempt(-1, [&] {
      profiles_.push_back(share(profile));
      return std::ssize(profiles_) - 1;
    });
  }
  int32_t getNbOptimizationProfiles() const noexcept override { return std::ssize(profiles_); }
  bool setCalibrationProfile(const nv::IOptimizationProfile* profile) noexcept override {
    return log_.succeeds([&] { calibration_profile_ = share(profile); });
  }
  const nv::IOptimizationProfile* getCalibrationProfile() noexcept override {
    return calibration_profile_.get();
  }

  nv::ITimingCache* createTimingCache(const void* bytes, size_t size) const noexcept override {
    return log_.make([&] {
      const std::span content(static_cast<const std::byte*>(bytes), bytes != nullptr ? size : 0);
      return new TimingCacheHandle(log_, tensorrt::create_timing_cache(content, Log(log_.sink())));
    });
  }
  bool setTimingCache(const nv::ITimingCache& cache, bool /*ignore_mismatch*/) noexcept override {
    return log_.succeeds([&] {
      timing_cache_ = std::make_unique<TimingCacheHandle>(log_, TimingCacheHandle::of(cache));
    });
  }
  const nv::ITimingCache* getTimingCache() const noexcept override { return timing_cache_.get(); }

  /// All but the options.
  tensorrt::BuilderConfig contents() const {
    tensorrt::BuilderConfig config;
    for (const auto& profile : profiles_) config.profiles.push_back(profile->checked());
    if (calibration_profile_) config.calibration_profile = calibration_profile_->checked();
    if (timing_cache_) config.timing_cache = timing_cache_->cache;
    return config;
  }

 private:
  using SharedProfile = std::shared_ptr<const ProfileHandle>;
  static SharedProfile share(const nv::IOptimizationProfile* profile) {
    return static_cast<const ProfileHandle*>(given(profile, "the profile"))->shared_from_this();
  }

  Reporter log_;
  std::vector<SharedProfile> profiles_;
  SharedProfile calibration_profile_;
  std::unique_ptr<TimingCacheHandle> timing_cache_;  ///< Shares the content of the program's.
};

class CalibratorAdapter final : public tensorrt::Int8Calibrator {
 public:
  explicit CalibratorAdapter(nv::IInt8Calibrator* calibrator) : calibrator_(calibrator) {}

  tensorrt::CalibrationAlgorithm algorithm() override {
    return static_cast<tensorrt::CalibrationAlgorithm>(calibrator_->getAlgorithm());
  }
  int64_t batch_size() override { return calibrator_->getBatchSize(); }
  std::vector<const void*> next_batch(const std::vector<std::string>& inputs) override {
    std::vector<const char*> names;
    for (const std::string& input : inputs) names.push_back(input.c_str());
    std::vector<void*> batch(inputs.size());
    if (!calibrator_->getBatch(batch.data(), names.data(), std::ssize(names))) return {};
    return {batch.begin(), batch.end()};
  }
  std::string read_cache() override {
    size_t length = 0;
    const void* const cache = calibrator_->readCalibrationCache(length);
    return cache != nullptr ? std::string(static_cast<const char*>(cache), length) : "";
  }
  void write_cache(const std::string& cache) override {
    calibrator_->writeCalibrationCache(cache.data(), cache.size());
  }

 private:
  nv::IInt8Calibrator* calibrator_;
};

class MonitorAdapter final : public tensorrt::ProgressMonitor {
 public:
  explicit MonitorAdapter(nv::IProgressMonitor* monitor) : monitor_(monitor) {}

  void phase_start(const std::string& phase, const std::optional<std::string>& parent,
                   int steps) override {
    monitor_->phaseStart(phase.c_str(), parent ? parent->c_str() : nullptr, steps);
  }
  bool step_complete(const std::string& phase, int step) override {
    return monitor_->stepComplete(phase.c_str(), step);
  }
  void phase_finish(const std::string& phase) override { monitor_->phaseFinish(phase.c_str()); }

 private:
  nv::IProgressMonitor* monitor_;
};

class Builder final : public Reporting<nv::IBuilder> {
 public:
  Builder(const Reporter& reporter, tensorrt::Release release)
      : Reporting(reporter), release_(release) {}

  nv::INetworkDefinition* createNetworkV2(uint32_t flags) noexcept override {
    return log_.make([&] { return new_network(log_.inherited(), flags, release_); });
  }
  nv::IBuilderConfig* createBuilderConfig() noexcept override {
    return log_.make([&] { return new ConfigHandle(log_); });
  }
  nv::IOptimizationProfile* createOptimizationProfile() noexcept override {
    return log_.make(
        [&] { return profiles_.emplace_back(std::make_shared<ProfileHandle>(log_)).get(); });
  }
  nv::IHostMemory* buildSerializedNetwork(nv::INetworkDefinition& network,
                                          nv::IBuilderConfig& config) noexcept override {
    const std::unique_ptr<nv::ICudaEngine> engine(buildEngineWithConfig(network, config));
    return engine ? engine->serialize() : nullptr;
  }
  bool buildSerializedNetworkToStream(nv::INetworkDefinition& network, nv::IBuilderConfig& config,
                                      nv::IStreamWriter& writer) noexcept override {
    const std::unique_ptr<nv::IHostMemory> plan(buildSerializedNetwork(network, config));
    return plan && log_.succeeds([&] {
      const auto size = static_cast<int64_t>(plan->size());
      const int64_t taken = given(&writer, "the writer")->write(plan->data(), size);
      if (taken != size) fail("the writer took {} of the plan's {} bytes", taken, size);
    });
  }
  nv::ICudaEngine* buildEngineWithConfig(nv::INetworkDefinition& network,
                                         nv::IBuilderConfig& config) noexcept override {
    return log_.make([&] {
      const auto* handle = static_cast<ConfigHandle*>(given(&config, "the config"));
      return build(network, handle->contents(), handle->options());
    });
  }
  nv::ICudaEngine* buildCudaEngine(nv::INetworkDefinition& network) noexcept override {
    return log_.make([&] { return build(network, {}, mOptions); });
  }
  bool isNetworkSupported(const nv::INetworkDefinition& network,
                          const nv::IBuilderConfig& /*config*/) const noexcept override {
    return log_.succeeds([&] { tensorrt::check_network(network_in(*state_of(network))); });
  }
  void setGpuAllocator(nv::IGpuAllocator* allocator) noexcept override { allocator_ = allocator; }
  bool platformHasTf32() const noexcept override { return tensorrt::platform_has_tf32(); }
  nv::ILogger* getLogger() const noexcept override { return log_.logger(); }

 private:
  nv::ICudaEngine* build(const nv::INetworkDefinition& network, tensorrt::BuilderConfig config,
                         const nv::quench_abi::Options& options) const {
    CalibratorAdapter calibrator(options.calibrator);
    MonitorAdapter monitor(options.monitor);
    if (options.calibrator != nullptr) config.calibrator = &calibrator;
    if (options.monitor != nullptr) config.progress_monitor = &monitor;
    config.flags = options.flags;
    config.optimization_level = options.optimizationLevel;
    config.workspace_limit = options.workspaceLimit;
    config.verbosity = static_cast<tensorrt::ProfilingVerbosity>(options.verbosity);
    config.prefers_dla = options.deviceType == nv::DeviceType::kDLA;
    config.max_batch_size = mMaxBatchSize;
    const Reporter log = log_.inherited();
    LoadOptions setting = tensorrt::library_options(log.sink());
    setting.gpu_allocator = to_gpu_allocator(allocator_);
    return new_engine(log, tensorrt::build_engine(network_in(*state_of(network)), config, setting));
  }

  PluginLogging plugin_logging_{log_};
  tensorrt::Release release_;
  nv::IGpuAllocator* allocator_ = nullptr;
  std::vector<std::shared_ptr<ProfileHandle>> profiles_;
};

}  // namespace

nv::IBuilder* new_builder(const Reporter& reporter, tensorrt::Release release) {
  return new Builder(reporter, release);
}

}  // namespace quench::nvinfer
