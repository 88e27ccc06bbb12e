#include "cli/bench/peer.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"
#include "cli/embedded.h"
#include "cli/feeds.h"
#include "cli/npy.h"
#include "cli/python.h"

namespace quench::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

double relative_distance(const Tensor& ours, const Tensor& theirs) {
  if (ours.dims != theirs.dims) return std::numeric_limits<double>::infinity();
  double distance = 0;
  double norm = 0;
  for (int64_t i = 0, count = ours.size(); i < count; ++i) {
    const double a = to_double(ours.get(i));
    const double b = to_double(theirs.get(i));
    if (std::isfinite(b)) norm += b * b;
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    distance += (a - b) * (a - b);
  }
  if (std::isnan(distance)) return std::numeric_limits<double>::infinity();
  return distance == 0 ? 0 : std::sqrt(distance / norm);
}

}  // namespace

PeerResult measure_onnxruntime(const fs::path& model, const Engine& engine, const Feeds& feeds,
                               double seconds) {
  const TemporaryFolder temporary;
  const fs::path& folder = temporary.path();
  Json request = {{"seconds", seconds},
                  {"threads", thread_count()},
                  {"cuda_ordinal", engine.cuda_ordinal()},
                  {"inputs", Json::array()},
                  {"outputs", Json::array()}};
  for (const auto& [name, array] : feeds) {
    write_npy(folder / fmt::format("input-{}.npy", request["inputs"].size()), to_tensor(array));
    request["inputs"].push_back(name);
  }
  for (const TensorInfo& output : engine.outputs()) request["outputs"].push_back(output.name);
  write_file(folder / "request.json", request.dump(-1, ' ', true, Json::error_handler_t::replace));
  write_file(folder / "peer.py", embedded::onnxruntime_peer_py);
  run_python({folder / "peer.py", folder, model}, "onnxruntime");

  if (!fs::exists(folder / "reply.json")) {
    fail("ONNX Runtime ended without a result. Leave out --against to time Quench alone");
  }
  const Json reply = Json::parse(read_file(folder / "reply.json").text());
  if (reply.contains("error")) {
    fail("cannot time ONNX Runtime: {}", reply["error"].get<std::string>());
  }
  PeerResult result = {"onnxruntime", reply["version"], reply["device"], reply["latencies"]};
  size_t position = 0;
  for (const Array& output : engine.run(feeds)) {
    const Tensor theirs = read_npy(folder / fmt::format("output-{}.npy", position++));
    result.difference = std::max(result.difference, relative_distance(to_tensor(output), theirs));
  }
  return result;
}

}  // namespace quench::cli
