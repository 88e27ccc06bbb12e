#include "cuda/codegen/shim_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "cuda/codegen/kernel.h"

namespace quench::testing {
namespace {

namespace fs = std::filesystem;

/// A name that no other thread or process uses, removed at the end of the scope.
class TemporaryFile {
 public:
  TemporaryFile() {
    static std::atomic<int> count;
    path = fs::path(QUENCH_SHIM_CACHE) / fmt::format("temporary-{}-{}", getpid(), count++);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() {
    std::error_code ignored;
    fs::remove(path, ignored);
  }

  fs::path path;
};

/// Returns what the command printed. Throws Error with its messages if it fails.
Bytes run_command(std::vector<std::string> words, const fs::path& input = "/dev/null") {
  const TemporaryFile output;
  const TemporaryFile messages;
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, input.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, output.path.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, 2, messages.path.c_str(), O_WRONLY | O_CREAT, 0600);
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail("cannot start {}", words[0]);
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0) {
    const Bytes log = read_file(messages.path);
    const size_t last_launch = log.text().rfind("launching ");
    fail("{} failed:\n{}", words[0],
         log.text().substr(last_launch == std::string_view::npos ? 0 : last_launch, 4000));
  }
  return read_file(output.path);
}

void compile_unless_cached(const fs::path& result, const std::vector<std::string>& options) {
  if (fs::exists(result)) return;
  const TemporaryFile partial;
  std::vector<std::string> words = {QUENCH_CXX, "-std=c++20", "-w", "-o", partial.path};
  words.insert(words.end(), options.begin(), options.end());
  run_command(words);
  fs::rename(partial.path, result);
}

/// A folder with the embedded headers, the shim's files over them, and the compiled shim.
const fs::path& shim_folder() {
  static const fs::path folder = [] {
    std::map<std::string, std::string> files;
    for (const cuda::Header& header : cuda::embedded_headers()) {
      files[std::string(header.name)] = header.text;
    }
    for (const auto& file : fs::directory_iterator(QUENCH_SOURCE_DIR "/tests/cuda/shim")) {
      files[file.path().filename()] = read_file(file.path()).text();
    }
    std::string everything = QUENCH_CXX;
    for (const auto& [name, text] : files) everything += name + text;
    fs::path path = fs::path(QUENCH_SHIM_CACHE) / digest_of(everything).hex();
    make_folder(path);
    for (const auto& [name, text] : files) write_file(path / name, text);
    // A shadow stack would not follow the fibers.
    compile_unless_cached(path / "shim.o",
                          {"-O1", "-fcf-protection=none", "-r", path / "fibers.cpp",
                           path / "dots.cpp", path / "main.cpp"});
    return path;
  }();
  return folder;
}

/// Each kernel gets a namespace, so its headers must have been included before.
std::string program_source(const std::vector<std::string>& kernels) {
  std::set<std::string> includes;
  std::string definitions;
  std::string entries;
  for (size_t i = 0; i < kernels.size(); ++i) {
    std::istringstream lines(kernels[i]);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("#include")) includes.insert(line);
    }
    definitions += fmt::format(
        "#define QUENCH_KERNEL kernel{0}\nnamespace k{0} {{\n{1}}}\n#undef QUENCH_KERNEL\n", i,
        kernels[i]);
    entries += fmt::format("  [](void** values) {{ call(k{0}::kernel{0}, values); }},\n", i);
  }
  std::string source = "#include \"prelude.cuh\"\n";
  for (const std::string& line : includes) source += line + "\n";
  return source + definitions + "const shim::Entry shim::kernels[] = {\n" + entries +
         "  nullptr};\n";
}

}  // namespace

fs::path compile_for_shim(const std::vector<std::string>& kernels) {
  const std::string source = program_source(kernels);
  fs::path program = shim_folder() / digest_of(source).hex();
  const fs::path source_path = program.string() + ".cpp";
  write_file(source_path, source);
  // Arrays on the stack are left to the bounds check: AddressSanitizer does not know the fibers.
  compile_unless_cached(
      program,
      {"-O0", "-g1", "-fcf-protection=none", "-fno-strict-aliasing", "-fno-exceptions",
       "-fsanitize=address,alignment,bounds,shift,integer-divide-by-zero",
       "-fsanitize=signed-integer-overflow,float-cast-overflow", "-fno-sanitize-recover=all",
       "--param=asan-stack=0", "-fno-sanitize-address-use-after-scope",
       "--param=asan-instrumentation-with-call-threshold=0", source_path,
       shim_folder() / "shim.o"});
  return program;
}

Bytes run_shim_job(const fs::path& program, std::string_view job) {
  const TemporaryFile input;
  write_file(input.path, job);
  return run_command({program}, input.path);
}

}  // namespace quench::testing
