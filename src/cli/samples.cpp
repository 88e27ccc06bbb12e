#include "cli/samples.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "cli/npy.h"
#include "cli/npz.h"
#include "cli/pictures.h"
#include "engine/accuracy/samples.h"
#include "engine/settings/names.h"

namespace quench::cli {
namespace {

namespace fs = std::filesystem;

bool has_extension(const fs::path& path, std::string_view extension) {
  return lower_case(path.extension().string()) == extension;
}

/// In order, without the hidden ones that editors and archivers leave.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> paths(fs::directory_iterator(folder, error), {});
  if (error) fail("cannot read the folder \"{}\": {}", folder.string(), error.message());
  std::erase_if(paths,
                [](const fs::path& path) { return path.filename().string().starts_with('.'); });
  std::ranges::sort(paths);
  return paths;
}

/// The names under which a sample may hold the inputs: their own, or numpy.savez's for their
/// places.
std::set<std::string> names_for(const std::vector<ModelPort>& inputs) {
  std::set<std::string> names;
  for (size_t i = 0; i < inputs.size(); ++i)
    names.insert({inputs[i].name, fmt::format("arr_{}", i)});
  return names;
}

Sample read_archive(const fs::path& path, const std::set<std::string>& wanted) {
  const Bytes file = read_file(path);
  Sample sample = {.name = path.string(), .files = {fs::absolute(path)}};
  const auto is_wanted = [&](const std::string& name) { return wanted.contains(name); };
  try {
    for (const auto& [name, tensor] : parse_npz(file, is_wanted)) {
      sample.feeds[name] = to_array(tensor);
    }
  } catch (const Error& error) {
    fail("cannot read \"{}\": {}", path.string(), error.what());
  }
  return sample;
}

/// The input that the file is named after, as `quench run` would name it.
std::string input_named_by(const fs::path& file, const std::vector<ModelPort>& inputs) {
  const std::string stem = file.stem().string();
  const auto input = std::ranges::find_if(
      inputs, [&](const ModelPort& port) { return safe_file_name(port.name) == stem; });
  return input != inputs.end() ? input->name : stem;
}

void add_arrays(const fs::path& folder, std::vector<fs::path> files,
                const std::vector<ModelPort>& inputs, std::vector<Sample>& samples) {
  std::erase_if(files, [](const fs::path& file) { return !has_extension(file, ".npy"); });
  if (files.empty()) return;
  if (inputs.size() == 1) {
    // Beside a file with the input's own name, the others are labels or results.
    const auto is_other = [&](const fs::path& file) {
      return input_named_by(file, inputs) != inputs[0].name;
    };
    if (!std::ranges::all_of(files, is_other)) std::erase_if(files, is_other);
    if (!std::ranges::all_of(files, holds_text)) std::erase_if(files, holds_text);
    for (const fs::path& file : files) {
      samples.push_back(
          {{{inputs[0].name, to_array(read_npy(file))}}, file.string(), {fs::absolute(file)}});
    }
    return;
  }
  const std::set<std::string> wanted = names_for(inputs);
  Sample& sample = samples.emplace_back(Sample{.name = folder.string()});
  for (const fs::path& file : files) {
    // The others keep their names, for the message if an input is missing.
    const std::string name = input_named_by(file, inputs);
    sample.feeds[name] = to_array(wanted.contains(name) ? read_npy(file) : Tensor{DType::f32, {0}});
    sample.files.push_back(fs::absolute(file));
  }
}

/// Whether the file could give an input at all.
bool may_be_input(const fs::path& file, const std::vector<ModelPort>& inputs) {
  if (!has_extension(file, ".npy")) return false;
  return inputs.size() == 1 ? !holds_text(file)
                            : names_for(inputs).contains(input_named_by(file, inputs));
}

}  // namespace

std::vector<Sample> read_samples(const fs::path& path, const Model& model) {
  if (!fs::exists(path)) fail("there is no folder of samples \"{}\"", path.string());
  const std::vector<ModelPort> inputs = model.inputs();
  const std::vector<fs::path> entries =
      fs::is_directory(path) ? entries_of(path) : std::vector{path};
  std::vector<Sample> samples;
  const bool has_own_arrays = std::ranges::any_of(
      entries, [&](const fs::path& file) { return may_be_input(file, inputs); });
  if (has_own_arrays) add_arrays(path, entries, inputs, samples);
  for (const fs::path& entry : entries) {
    if (fs::is_directory(entry)) {
      add_arrays(entry, entries_of(entry), inputs, samples);
    } else if (has_extension(entry, ".npz")) {
      samples.push_back(read_archive(entry, names_for(inputs)));
    }
  }
  // Beside other samples they are labels or the like. Alone, they get the error that says why not.
  if (samples.empty()) add_arrays(path, entries, inputs, samples);
  if (samples.empty()) {
    fail("\"{}\" has no .npy or .npz file. Save samples with numpy.save or numpy.savez{}",
         path.string(),
         sample_pictures(path).empty() ? "" : ". Only the command's --samples reads pictures");
  }
  return samples;
}

std::vector<fs::path> sample_files(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  std::vector<fs::path> files;
  for (const fs::path& entry : entries_of(path)) {
    for (const fs::path& file : fs::is_directory(entry) ? entries_of(entry) : std::vector{entry}) {
      if (has_extension(file, ".npy") || has_extension(file, ".npz") || is_picture(file)) {
        files.push_back(file);
      }
    }
  }
  return files;
}

std::vector<fs::path> sample_pictures(const fs::path& path) {
  std::vector<fs::path> files = sample_files(path);
  if (!fs::exists(path) || !std::ranges::all_of(files, is_picture)) files.clear();
  return files;
}

}  // namespace quench::cli
