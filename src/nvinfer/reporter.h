#pragma once

#include <memory>
#include <string_view>

#include "base/log.h"
#include "tensorrt/plugins/interface.h"

/// TensorRT's C++ interface, over src/tensorrt. include/tensorrt declares what is implemented here.
namespace quench::nvinfer {

namespace nv = nvinfer1;
using tensorrt::from_nv;
using tensorrt::text_or_empty;
using tensorrt::to_nv;

inline constexpr nv::Dims64 invalid_dims = {-1, {}};

/// Where one object's messages go: its logger or, for errors, any recorder. Copies share the
/// recorder.
class Reporter {
 public:
  explicit Reporter(nv::ILogger* logger);
  /// For an object that this one's owner makes, whose recorder may then be changed.
  Reporter inherited() const;

  nv::ILogger* logger() const;
  nv::IErrorRecorder* recorder() const;
  void set_recorder(nv::IErrorRecorder* recorder) const;
  void write(Severity severity, std::string_view message) const noexcept;
  Log::Sink sink() const;

  /// What `work` gives or, having logged what it throws, `failure`.
  template <typename Result, typename Work>
  Result attempt(Result failure, const Work& work) const noexcept {
    try {
      return work();
    } catch (...) {
      report_exception();
      return failure;
    }
  }

  template <typename Work>
  bool succeeds(const Work& work) const noexcept {
    return attempt(false, [&] { return work(), true; });
  }

  /// The same for a new object, or null.
  template <typename Work>
  auto make(const Work& work) const noexcept {
    return attempt<decltype(work())>(nullptr, work);
  }

 private:
  void report_exception() const noexcept;

  struct State;
  std::shared_ptr<State> state_;
};

/// Implements the error recorder's accessors.
template <typename Interface>
class Reporting : public Interface {
 public:
  explicit Reporting(Reporter reporter) : log_(std::move(reporter)) {}
  void setErrorRecorder(nv::IErrorRecorder* recorder) noexcept final {
    log_.set_recorder(recorder);
  }
  nv::IErrorRecorder* getErrorRecorder() const noexcept final { return log_.recorder(); }
  const Reporter& reporter() const { return log_; }

 protected:
  Reporter log_;
};

/// While it lives, plugins and the registry log to its logger.
class PluginLogging {
 public:
  explicit PluginLogging(const Reporter& reporter);
  PluginLogging(const PluginLogging&) = delete;
  ~PluginLogging();

 private:
  nv::ILogger* logger_;
};

/// Throws Error if it is null, as a reference that a program has made from a pointer may be too.
void check_given(const void* pointer, std::string_view what);

template <typename T>
T* given(T* pointer, std::string_view what) {
  check_given(static_cast<const void*>(pointer), what);
  return pointer;
}

}  // namespace quench::nvinfer
