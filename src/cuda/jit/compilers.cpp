#include "cuda/jit/compilers.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "cuda/driver/shared_library.h"
#include "cuda/jit/nvrtc.h"

namespace quench::cuda {
namespace {

/// Comes before each source. The key shows that both sides have the same headers and NVRTC.
struct Request {
  Gpu gpu;
  Digest key;
};

template <typename Transfer>
void transfer_all(size_t bytes, Transfer transfer) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = transfer(done, bytes - done);
    if (count == 0 || (count < 0 && errno != EINTR)) fail("the other process has gone");
    if (count > 0) done += count;
  }
}

void send_all(int socket, const void* data, size_t bytes) {
  transfer_all(bytes, [&](size_t done, size_t left) {
    return send(socket, static_cast<const char*>(data) + done, left, MSG_NOSIGNAL);
  });
}

void receive_all(int socket, void* data, size_t bytes) {
  transfer_all(bytes, [&](size_t done, size_t left) {
    return recv(socket, static_cast<char*>(data) + done, left, 0);
  });
}

void send_text(int socket, std::string_view text) {
  const size_t size = text.size();
  send_all(socket, &size, sizeof size);
  send_all(socket, text.data(), size);
}

Bytes receive_text(int socket) {
  size_t size = 0;
  receive_all(socket, &size, sizeof size);
  Bytes text = Bytes::allocate(size);
  receive_all(socket, text.mutable_data(), size);
  return text;
}

}  // namespace

class Compilers::Helper {
 public:
  Helper(std::string program, std::string library) {
    std::array<int, 2> ends = {};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail("cannot make a socket: {}", std::strerror(errno));
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    const std::array<char*, 3> words = {program.data(), library.data(), nullptr};
    const int error = posix_spawn(&process_, words[0], &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    socket_ = ends[0];
    if (error == 0) return;
    close(socket_);
    fail("cannot start {}: {}", program, std::strerror(error));
  }
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;

  ~Helper() {
    shutdown(socket_, SHUT_RDWR);  // Closing alone would not do if the host has forked.
    close(socket_);
    while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  Bytes compile(const std::string& source, const Gpu& gpu) const {
    const Request request = {gpu, kernel_key(source, gpu)};
    send_all(socket_, &request, sizeof request);
    send_text(socket_, source);
    return receive_text(socket_);
  }

 private:
  pid_t process_ = 0;
  int socket_ = -1;
};

Compilers::Compilers(std::filesystem::path helper, int threads_here)
    : helper_(std::move(helper)), threads_here_(threads_here) {}

Compilers::~Compilers() = default;

std::filesystem::path Compilers::installed_helper() {
  // A relative path may no longer lead there.
  std::filesystem::path file = own_file();
  return file.is_absolute() ? file.replace_filename("quench-nvrtc") : "";
}

Bytes Compilers::compile(const std::string& source, const Gpu& gpu) {
  const auto leave = [](std::atomic<int>* count) { --*count; };
  const bool is_crowded = ++busy_here_ > threads_here_;
  std::unique_ptr<std::atomic<int>, decltype(leave)> place(&busy_here_);
  if (is_crowded && helpers_work_) {
    place.reset();
    if (std::optional<Bytes> cubin = ask_a_helper(source, gpu)) return *std::move(cubin);
  }
  return compile_kernel(source, gpu);
}

std::optional<Bytes> Compilers::ask_a_helper(const std::string& source, const Gpu& gpu) {
  std::unique_ptr<Helper> helper;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    helper = std::move(idle_.back());
    idle_.pop_back();
  }
  try {
    if (!helper) helper = std::make_unique<Helper>(helper_, toolchain_for(gpu).path);
    Bytes cubin = helper->compile(source, gpu);
    ++helped_;
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(helper));
    return cubin;
  } catch (const Error&) {
    // If the source is at fault, compiling it here gives the message.
    helpers_work_ = false;
    return std::nullopt;
  }
}

void serve_compilations(int socket) {
  try {
    for (Request request;;) {
      receive_all(socket, &request, sizeof request);
      const std::string source(receive_text(socket).text());
      if (kernel_key(source, request.gpu) != request.key) return;
      send_text(socket, compile_kernel(source, request.gpu).text());
    }
  } catch (const Error&) {
    return;
  }
}

}  // namespace quench::cuda
