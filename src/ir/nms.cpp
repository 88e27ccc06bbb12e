#include "ir/nms.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace quench {
namespace {

Corners low_corner_first(Corners box) {
  if (box[0] > box[2]) std::swap(box[0], box[2]);
  if (box[1] > box[3]) std::swap(box[1], box[3]);
  return box;
}

float area_of(const Corners& box, float margin) {
  return (box[2] - box[0] + margin) * (box[3] - box[1] + margin);
}

/// A box with a NaN hides nothing, and nothing hides it. kernels/nms.cuh rounds in the same places.
bool hides(const op::Nms& rule, const Corners& a, const Corners& b) {
  if (!(a[0] <= b[2] && b[0] <= a[2] && a[1] <= b[3] && b[1] <= a[3])) return false;
  const float shared = area_of(
      {std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])},
      rule.intersection_margin);
  const float both = area_of(a, rule.box_margin) + area_of(b, rule.box_margin);
  return shared / (both - shared) > rule.threshold;
}

}  // namespace

void suppress_overlaps(const op::Nms& rule, std::span<const float> scores, int64_t classes,
                       const std::function<Corners(int64_t position)>& box_at,
                       std::span<int64_t> kept) {
  // A heap, as the first few candidates are mostly enough.
  std::vector<std::pair<float, int64_t>> heap;
  for (int64_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] > -std::numeric_limits<float>::infinity()) heap.emplace_back(scores[i], -i);
  }
  std::ranges::make_heap(heap);

  std::ranges::fill(kept, -1);
  std::vector<std::pair<int64_t, Corners>> found;  // With their classes.
  for (int64_t seen = 0; seen < rule.limit && !heap.empty() && found.size() < kept.size(); ++seen) {
    std::ranges::pop_heap(heap);
    const int64_t position = -heap.back().second;
    heap.pop_back();
    const int64_t label = position % classes;
    const Corners box = low_corner_first(box_at(position));
    const auto hides_it = [&](const auto& better) {
      return better.first == label && hides(rule, better.second, box);
    };
    if (std::ranges::any_of(found, hides_it)) continue;
    kept[found.size()] = position;
    found.emplace_back(label, box);
  }
}

std::string to_string(const op::Nms& rule) {
  return fmt::format("nms limit={} threshold={} margins={},{}", rule.limit, rule.threshold,
                     rule.box_margin, rule.intersection_margin);
}

}  // namespace quench
