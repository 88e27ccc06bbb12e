#include "nvinfer/reporter.h"

#include <atomic>

#include "tensorrt/plugins/registry.h"

namespace quench::nvinfer {

struct Reporter::State {
  nv::ILogger* logger = nullptr;
  std::atomic<nv::IErrorRecorder*> recorder = nullptr;

  ~State() {
    if (nv::IErrorRecorder* last = recorder) last->decRefCount();
  }
};

Reporter::Reporter(nv::ILogger* logger) : state_(std::make_shared<State>()) {
  state_->logger = logger != nullptr ? logger : tensorrt::plugin_registry().getLogger();
}

Reporter Reporter::inherited() const {
  const Reporter heir(logger());
  heir.set_recorder(recorder());
  return heir;
}

nv::ILogger* Reporter::logger() const { return state_->logger; }

nv::IErrorRecorder* Reporter::recorder() const { return state_->recorder; }

void Reporter::set_recorder(nv::IErrorRecorder* recorder) const {
  if (recorder != nullptr) recorder->incRefCount();
  if (nv::IErrorRecorder* former = state_->recorder.exchange(recorder)) former->decRefCount();
}

void Reporter::write(Severity severity, std::string_view message) const noexcept try {
  const std::string text = printable(message);
  if (nv::IErrorRecorder* errors = recorder(); errors != nullptr && severity == Severity::error) {
    errors->reportError(nv::ErrorCode::kUNSPECIFIED_ERROR, text.c_str());
  } else {
    // TensorRT's severities start with one more, kINTERNAL_ERROR.
    logger()->log(static_cast<nv::ILogger::Severity>(static_cast<int>(severity) + 1), text.c_str());
  }
} catch (...) {
  Log().write(severity, message);
}

Log::Sink Reporter::sink() const {
  return [copy = *this](Severity severity, std::string_view message) {
    copy.write(severity, message);
  };
}

void Reporter::report_exception() const noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    write(Severity::error, error.what());
  } catch (...) {
    write(Severity::error, "a plugin or a callback has thrown an exception");
  }
}

PluginLogging::PluginLogging(const Reporter& reporter) : logger_(reporter.logger()) {
  tensorrt::plugin_registry().setLogger(logger_);
  reporter.write(Severity::info,
                 fmt::format("Quench {} is in use, in place of TensorRT", version()));
}

PluginLogging::~PluginLogging() { tensorrt::plugin_registry().forgetLogger(logger_); }

void check_given(const void* pointer, std::string_view what) {
  if (pointer == nullptr) fail("{} is null. If an earlier call gave that, see its error", what);
}

}  // namespace quench::nvinfer
