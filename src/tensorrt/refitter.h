#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensorrt/engine.h"
#include "tensorrt/layer_settings.h"
#include "tensorrt/parser.h"
#include "tensorrt/weight_names.h"

namespace quench::tensorrt {

/// TensorRT's IRefitter, and the work of its IParserRefitter. Folding is redone from the weights
/// that the engine holds, so only a stripped plan's are ever missing. One thread uses it at a time.
class Refitter {
 public:
  /// Borrowed until they are unset, and read by every refit.
  struct Given {
    Weights weights;
    bool on_device = false;
  };

  explicit Refitter(CudaEngine engine);

  /// They last as long as the engine. The second of each pair has each name once.
  std::vector<const NamedWeight*> all_uses() const;
  std::vector<const NamedWeight*> all_names() const;
  std::vector<const NamedWeight*> missing_uses() const;
  std::vector<const NamedWeight*> missing_names() const;

  /// With no values.
  Weights prototype(const std::string& name) const;
  const std::string& name_of(const std::string& layer, WeightsRole role) const;
  void set(const std::string& name, const Given& given);
  const Given& get(const std::string& name) const;
  /// False if they were not set.
  bool unset(const std::string& name) { return given_.erase(name) > 0; }

  /// Waits until it is done. Without a stream, device memory is read after the default stream's
  /// work.
  void refit(std::optional<Stream> stream = std::nullopt) const;

  // These refit at once, with the model's weights and those that are set for other names. External
  // data is looked for as by the parser.
  std::vector<ParserError> refit_from_bytes(std::span<const std::byte> model,
                                            const std::filesystem::path& path) const;
  std::vector<ParserError> refit_from_file(const std::filesystem::path& path) const;

 private:
  const std::vector<const NamedWeight*>& uses_of(const std::string& name) const;
  NamedArrays given_arrays() const;
  std::optional<Stream> stream_for_given() const;
  std::vector<ParserError> refit_from(const std::function<Model()>& read) const;
  void refit_from(const Model& model) const;

  CudaEngine engine_;
  std::map<std::string, std::vector<const NamedWeight*>> uses_;
  std::map<std::string, Given> given_;
};

/// TensorRT's `serializeWithConfig`. Without a choice, as its `serialize`: an engine that was built
/// with STRIP_PLAN leaves its weights out until it has been refitted.
std::vector<std::byte> serialize_engine(const CudaEngine& engine,
                                        std::optional<bool> excludes_weights = std::nullopt);
/// Of the weights that the engine still lacks.
size_t stripped_bytes(const CudaEngine& engine);

}  // namespace quench::tensorrt
