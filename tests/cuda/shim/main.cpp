// Carries out a job, as launch.h describes it. Each buffer is an allocation of its exact size.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "launch.h"

namespace shim {
namespace {

void read_bytes(void* to, size_t size) {
  if (size > 0 && std::fread(to, size, 1, stdin) != 1) fault("the job ends early");
}

template <typename T = long long>
T read_word() {
  long long word = 0;
  read_bytes(&word, sizeof word);
  return static_cast<T>(word);
}

Dim3 read_dim3() { return {read_word<unsigned>(), read_word<unsigned>(), read_word<unsigned>()}; }

class Job {
 public:
  void reset() {
    buffers_.clear();
    symbols_.resize(read_word());
    read_bytes(symbols_.data(), symbols_.size() * sizeof(long long));
  }

  void add_buffer() {
    Buffer& buffer = buffers_.emplace_back();
    buffer.bytes.assign(read_word(), '\xFF');
    buffer.is_constant = read_word<bool>();
    buffer.pointer = buffer.bytes.data();
    buffer.slot = &buffer.pointer;
    read_bytes(buffer.pointer, read_word());
  }

  void launch() {
    Launch launch;
    launch.name.resize(read_word());
    read_bytes(launch.name.data(), launch.name.size());
    launch.kernel = kernels[read_word()];
    launch.grid = read_dim3();
    launch.cluster = read_dim3();
    launch.threads = read_word<unsigned>();
    launch.shared_bytes = read_word();
    long long* sizes = symbols_.data();
    launch.arguments = {&sizes};
    std::deque<TensorMap> maps;
    std::deque<std::array<long long, 4>> values;
    for (auto count = read_word(); count > 0; --count) {
      const auto kind = read_word<Argument>();
      if (kind == Argument::by_value) {
        read_bytes(values.emplace_back().data(), read_word());
        launch.arguments.push_back(values.back().data());
        continue;
      }
      if (kind == Argument::address_space_map) {
        read_bytes(&maps.emplace_back(), sizeof(TensorMap));
        maps.back().first = reinterpret_cast<long long>(sizes);
        launch.arguments.push_back(&maps.back());
        continue;
      }
      Buffer& buffer = buffers_.at(read_word());
      if (!buffer.is_constant && kind != Argument::early_slot) {
        launch.activations.emplace_back(buffer.bytes);
      }
      if (kind == Argument::tensor_map) {
        const long long offset = read_word();
        read_bytes(&maps.emplace_back(), sizeof(TensorMap));
        maps.back().first = reinterpret_cast<long long>(buffer.pointer) + offset;
        launch.arguments.push_back(&maps.back());
      } else if (kind == Argument::slot || kind == Argument::early_slot) {
        launch.arguments.push_back(&buffer.slot);
      } else {
        launch.arguments.push_back(&buffer.pointer);
      }
    }
    run(launch);
  }

  void respond() const {
    const std::vector<char>& bytes = buffers_.at(read_word()).bytes;
    if (!bytes.empty()) std::fwrite(bytes.data(), bytes.size(), 1, stdout);
  }

 private:
  struct Buffer {
    std::vector<char> bytes;
    bool is_constant = false;
    char* pointer = nullptr;
    char** slot = nullptr;
  };

  std::vector<long long> symbols_;
  std::deque<Buffer> buffers_;
};

}  // namespace
}  // namespace shim

// The leak checker cannot run under a debugger or in some containers, and kernels allocate nothing.
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }

int main() {
  using shim::Command;
  shim::Job job;
  for (Command command{}; std::fread(&command, sizeof command, 1, stdin) == 1;) {
    if (command == Command::reset) job.reset();
    if (command == Command::buffer) job.add_buffer();
    if (command == Command::launch) job.launch();
    if (command == Command::respond) job.respond();
  }
}
