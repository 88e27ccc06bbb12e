#include "engine/settings/patterns.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "engine/settings/names.h"
#include "import/import.h"

namespace quench {
namespace {

using Axes = std::map<std::string, AxisRange>;  ///< By name.
constexpr size_t no_match = std::string_view::npos;

/// The text around the stars.
std::vector<std::string_view> literals_of(std::string_view pattern) {
  std::vector<std::string_view> literals;
  for (size_t star = pattern.find('*'); star != no_match; star = pattern.find('*')) {
    literals.push_back(pattern.substr(0, star));
    pattern.remove_prefix(star + 1);
  }
  literals.push_back(pattern);
  return literals;
}

/// What each star stands for, if the name matches. All but the last take as little as they can.
std::optional<std::vector<std::string_view>> match(std::string_view pattern,
                                                   std::string_view name) {
  const std::vector<std::string_view> literals = literals_of(pattern);
  if (!name.starts_with(literals.front())) return std::nullopt;
  name.remove_prefix(literals.front().size());
  std::vector<std::string_view> stars;
  for (size_t i = 1; i < literals.size(); ++i) {
    const size_t end = i + 1 < literals.size() ? name.find(literals[i]) : name.rfind(literals[i]);
    if (end == no_match) return std::nullopt;
    stars.push_back(name.substr(0, end));
    name.remove_prefix(end + literals[i].size());
  }
  return name.empty() ? std::optional(stars) : std::nullopt;
}

size_t position_among(const std::vector<onnx::ValueInfo>& ports, const std::string& name) {
  return std::ranges::find(ports, name, &onnx::ValueInfo::name) - ports.begin();
}

bool is_among(const std::vector<onnx::ValueInfo>& ports, const std::string& name) {
  return position_among(ports, name) < ports.size();
}

std::string list_ports(const std::vector<onnx::ValueInfo>& ports) {
  std::vector<std::string> names;
  for (const onnx::ValueInfo& port : ports) names.push_back(port.name);
  return names_text(names);
}

/// As the engine's ports name them. Empty for a fixed axis.
std::vector<std::string> axis_names_of(const onnx::ValueInfo& input) {
  std::vector<std::string> names;
  for (const auto& [size, name] : input.shape.value_or(std::vector<onnx::Dimension>())) {
    names.push_back(size >= 0      ? ""
                    : name.empty() ? fmt::format("{}_{}", input.name, names.size())
                                   : name);
  }
  return names;
}

AxisRange axis_range(const std::string& name, const ShapeRange& range) {
  const auto& [min, opt, max] = range;
  AxisRange axis;
  if (min.size() == 1 && opt.size() == 1 && max.size() == 1) {
    axis = {min[0], opt[0], max[0]};
  } else if (opt.size() == 3 && min == opt && max == opt) {
    axis = {opt[0], opt[1], opt[2]};  // Three sizes cannot be told from a shape until now.
  } else {
    fail("\"{}\" is an axis, so it needs one size or three (min, opt, max), not {}", name,
         shape_text(opt));
  }
  if (axis.min < 0 || axis.min > axis.hint || axis.hint > axis.max) {
    fail("the axis \"{}\" is given the sizes {}, {} and {}, but needs 0 <= min <= opt <= max", name,
         axis.min, axis.hint, axis.max);
  }
  return axis;
}

/// Each open axis takes the typical size of an earlier one of its name.
class RangeMaker {
 public:
  RangeMaker(const onnx::Graph& graph, const Profile& listed, Axes axes) : axes_(std::move(axes)) {
    for (const onnx::ValueInfo& input : graph.inputs) {
      if (!listed.contains(input.name)) continue;
      const std::vector<std::string> names = axis_names_of(input);
      const auto& [min, opt, max] = listed.at(input.name);
      for (size_t i = 0; i < std::min({names.size(), opt.size(), max.size()}); ++i) {
        if (max[i] != open_end) axes_.try_emplace(names[i], open_axis(opt[i]));
      }
    }
  }

  ShapeRange range_of(const onnx::ValueInfo& input, int64_t batch, int64_t length) {
    ShapeRange range;
    for (const std::string& name : axis_names_of(input)) {
      const size_t axis = range.opt.size();
      const int64_t size = input.shape.value()[axis].size;
      const AxisRange open = open_axis(axis == 0 ? batch : length);
      const auto [min, opt, max] =
          size >= 0 ? AxisRange{size, size, size} : axes_.try_emplace(name, open).first->second;
      range.min.push_back(min);
      range.opt.push_back(opt);
      range.max.push_back(max);
    }
    return range;
  }

 private:
  static AxisRange open_axis(int64_t typical) {
    return {1, std::clamp<int64_t>(typical, 1, open_end), open_end};
  }

  Axes axes_;
};

/// Gives the range to the inputs that match and are not listed by name. False if none matches.
bool apply_pattern(const onnx::Graph& graph, const Profile& given, const std::string& pattern,
                   Profile& profile) {
  bool matches = false;
  for (const onnx::ValueInfo& input : graph.inputs) {
    if (!match(pattern, input.name)) continue;
    matches = true;
    if (given.contains(input.name) || profile.emplace(input.name, given.at(pattern)).second)
      continue;
    fail("input \"{}\" matches \"{}\" and another pattern. Give its shape by its own name",
         input.name, pattern);
  }
  return matches;
}

Profile resolve_profile(const onnx::Graph& graph, const Profile& given) {
  std::set<std::string> axis_names;
  for (const onnx::ValueInfo& input : graph.inputs) {
    for (const std::string& name : axis_names_of(input)) axis_names.insert(name);
  }
  axis_names.erase("");

  Profile profile;
  Axes axes;
  for (const auto& [key, range] : given) {
    if (is_among(graph.inputs, key) || is_among(graph.optional_inputs, key)) {
      profile[key] = range;
    } else if (axis_names.contains(key)) {
      axes[key] = axis_range(key, range);
    } else if (!apply_pattern(graph, given, key, profile)) {
      fail(
          "a shape is given for \"{}\", which is not an input of the model, a pattern for some or "
          "a dynamic axis. The inputs are {}, and the axes {}",
          key, list_ports(graph.inputs), names_text({axis_names.begin(), axis_names.end()}));
    }
  }
  RangeMaker maker(graph, profile, axes);
  const auto is_given = [&](const std::string& name) { return axes.contains(name); };
  for (const onnx::ValueInfo& input : graph.inputs) {
    if (!profile.contains(input.name) && std::ranges::any_of(axis_names_of(input), is_given)) {
      profile[input.name] = maker.range_of(input, typical_batch, typical_length);
    }
  }
  return profile;
}

}  // namespace

std::vector<Profile> resolve_profiles(const onnx::Graph& graph, const std::vector<Profile>& given) {
  std::vector<Profile> profiles;
  for (const Profile& profile : given) profiles.push_back(resolve_profile(graph, profile));
  return profiles;
}

Profile with_open_inputs(const onnx::Graph& graph, Profile profile, int64_t typical) {
  RangeMaker maker(graph, profile, {});
  for (const onnx::ValueInfo& input : graph.inputs) {
    if (!input.shape) continue;
    const ShapeRange open = maker.range_of(input, typical, typical);
    auto& [min, opt, max] = profile.try_emplace(input.name, open).first->second;
    for (size_t i = 0; i < std::min(open.opt.size(), opt.size()); ++i) {
      if (max[i] == open_end) opt[i] = std::max(open.opt[i], min[i]);
    }
  }
  return profile;
}

StateNames resolve_state(const onnx::Graph& graph, const StateNames& given) {
  StateNames state;
  std::set<std::string> fed;
  const auto add = [&](const std::string& output, const std::string& input) {
    if (!is_among(graph.inputs, input)) {
      fail(
          "the state in output \"{}\" is to go to \"{}\", which is not an input. The inputs are {}",
          output, input, list_ports(graph.inputs));
    }
    if (!state.emplace(output, input).second || !fed.insert(input).second) {
      fail("output \"{}\" or input \"{}\" is in two pairs of the state. Narrow the patterns",
           output, input);
    }
  };
  for (const auto& [from, to] : given) {
    if (is_among(graph.outputs, from)) {
      add(from, to);
      continue;
    }
    const std::vector<std::string_view> literals = literals_of(to);
    const size_t before = state.size();
    for (const onnx::ValueInfo& output : graph.outputs) {
      const auto stars = match(from, output.name);
      if (!stars) continue;
      if (stars->size() + 1 != literals.size()) {
        fail("the state's patterns \"{}\" and \"{}\" must have equally many stars", from, to);
      }
      std::string input(literals[0]);
      for (size_t i = 0; i < stars->size(); ++i) (input += (*stars)[i]) += literals[i + 1];
      add(output.name, input);
    }
    if (state.size() == before) {
      fail("the state maps outputs to inputs, but no output matches \"{}\". The outputs are {}",
           from, list_ports(graph.outputs));
    }
  }
  return state;
}

std::map<size_t, size_t> state_positions(const onnx::Graph& graph, const StateNames& state) {
  std::map<size_t, size_t> positions;
  for (const auto& [output, input] : state) {
    if (!is_among(graph.outputs, output) || !is_among(graph.inputs, input)) continue;
    positions[position_among(graph.outputs, output)] = position_among(graph.inputs, input);
  }
  return positions;
}

}  // namespace quench
