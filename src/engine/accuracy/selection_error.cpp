#include "engine/accuracy/selection_error.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace quench {
namespace {

/// Rounding moves no one score by more than about this many times the L2 error of them all. So a
/// single wide gap counts for that much, however many right choices surround it.
constexpr double most_deviations = 5;

double square(double x) { return x * x; }

/// By how much `a` exceeds `b`. Equal infinities tie.
double excess(double a, double b) { return a > b ? a - b : 0; }

double root_of_ratio(double squares, double norm) {
  return squares == 0 ? 0 : std::sqrt(squares / norm);
}

bool are_distinct_and_below(Dims indices, int64_t end) {
  std::ranges::sort(indices);
  return indices.empty() || (indices.front() >= 0 && indices.back() < end &&
                             std::ranges::adjacent_find(indices) == indices.end());
}

// TopK

double squared_distance(std::span<const double> a, std::span<const double> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] == b[i] ? 0 : square(a[i] - b[i]);
  return sum;
}

double finite_mean(std::span<const double> values) {
  double sum = 0;
  double count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    sum += value;
    ++count;
  }
  return sum / std::max(count, 1.0);
}

/// Sums of squares over the rows.
struct TopKSums {
  double by_place = 0;  ///< Of the chosen scores less the best ones, place by place.
  double as_sets = 0;   ///< The same, once the chosen are sorted too.
  double norm = 0;      ///< Of the best scores.
  double lead = 0;      ///< Of the best scores less the mean of their row.

  double count = 0;
  std::vector<std::pair<double, double>> misplaced;  ///< A chosen score, and the one due there.

  /// Reorders both.
  void add(std::vector<double>& row, std::vector<double>& chosen) {
    const double mean = finite_mean(row);
    std::ranges::partial_sort(row, row.begin() + std::ssize(chosen), std::greater());
    const std::span<const double> best(row.data(), chosen.size());
    by_place += squared_distance(chosen, best);
    count += static_cast<double>(best.size());
    for (size_t i = 0; i < best.size(); ++i) {
      if (chosen[i] != best[i]) misplaced.emplace_back(chosen[i], best[i]);
    }
    std::ranges::sort(chosen, std::greater());
    as_sets += squared_distance(chosen, best);
    for (const double score : best) {
      if (!std::isfinite(score)) continue;
      norm += square(score);
      lead += square(score - mean);
    }
  }

  /// Next to a large offset that all scores share, any choice would seem a near-tie. So taking
  /// other elements, unlike reordering the right ones, is measured against the lead of the best.
  double error() const {
    constexpr double least_lead = 1e-3;  // Of their size: rows that tie throughout have none.
    double error =
        std::max(root_of_ratio(by_place, norm),
                 root_of_ratio(as_sets, std::clamp(lead, square(least_lead) * norm, norm)));
    for (const auto& [chosen, due] : misplaced) {
      const double size = std::max(std::abs(due), std::sqrt(norm / count));
      error = std::max(error, std::abs(chosen - due) / size / most_deviations);
    }
    return error;
  }
};

// NonMaxSuppression

struct Candidate {
  double score = 0;
  std::array<double, 2> low = {};
  std::array<double, 2> high = {};

  double area() const { return (high[0] - low[0]) * (high[1] - low[1]); }
};

double iou(const Candidate& a, const Candidate& b) {
  double shared = 1;
  for (size_t axis = 0; axis < 2; ++axis) {
    shared *= excess(std::min(a.high[axis], b.high[axis]), std::max(a.low[axis], b.low[axis]));
  }
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

/// Judges the boxes that were kept of each class of each image, which is a `row` of the scores.
class SuppressionJudge {
 public:
  /// `typical_score` is the least that differences of scores are relative to.
  SuppressionJudge(const Suppression& problem, double typical_score)
      : problem_(problem), count_(problem.scores.dims[2]), typical_score_(typical_score) {}

  void add(int64_t row, const Dims& indices) {
    std::vector<Candidate> kept;
    std::vector<bool> is_kept(count_);
    for (const int64_t index : indices) {
      const Candidate box = candidate(row, index);
      note(error_of_keeping(box, kept));
      kept.push_back(box);
      is_kept[index] = true;
    }
    for (int64_t index = 0; index < count_; ++index) {
      if (is_kept[index] || !(score(row, index) > problem_.score_threshold)) continue;
      note(error_of_dropping(candidate(row, index), kept));
    }
  }

  double error(double kept_boxes) const {
    return std::max(root_of_ratio(squares_, kept_boxes), worst_ / most_deviations);
  }

 private:
  void note(double error) {
    squares_ += square(error);
    worst_ = std::max(worst_, error);
  }

  double score(int64_t row, int64_t index) const {
    return to_double(problem_.scores.get(row * count_ + index));
  }

  Candidate candidate(int64_t row, int64_t index) const {
    Candidate box = {score(row, index)};
    const int64_t first = (row / problem_.scores.dims[1] * count_ + index) * 4;
    for (int axis = 0; axis < 2; ++axis) {
      const double a = to_double(problem_.boxes.get(first + axis));
      const double b = to_double(problem_.boxes.get(first + axis + 2));
      box.low[axis] = problem_.centred ? a - b / 2 : std::min(a, b);
      box.high[axis] = problem_.centred ? a + b / 2 : std::max(a, b);
    }
    return box;
  }

  /// By how much the one score beats the other, relatively.
  double lead(double score, double other) const {
    const double size = std::isfinite(score) ? std::abs(score) : 0;
    return excess(score, other) / std::max(size, typical_score_);
  }

  bool is_full(const std::vector<Candidate>& kept) const {
    return static_cast<double>(kept.size()) >= problem_.most_per_class;
  }

  /// A kept box passes the threshold, and neither beats nor overlaps one before it.
  double error_of_keeping(const Candidate& box, const std::vector<Candidate>& earlier) const {
    if (is_full(earlier) || std::isnan(box.score)) return INFINITY;
    double error = lead(problem_.score_threshold, box.score);
    for (const Candidate& other : earlier) {
      error = std::max(
          {error, lead(box.score, other.score), excess(iou(box, other), problem_.iou_threshold)});
    }
    return error;
  }

  /// A dropped box fails the threshold, comes after the last place, or is hidden by a better one.
  double error_of_dropping(const Candidate& box, const std::vector<Candidate>& kept) const {
    double error = lead(box.score, problem_.score_threshold);
    if (is_full(kept))
      error = kept.empty() ? 0 : std::min(error, lead(box.score, kept.back().score));
    for (const Candidate& other : kept) {
      if (error == 0) break;
      // However low the threshold, a box hides none that it does not touch.
      const double overlap = iou(box, other);
      if (overlap == 0) continue;
      error = std::min(
          error, std::max(lead(box.score, other.score), excess(problem_.iou_threshold, overlap)));
    }
    return error;
  }

  const Suppression& problem_;
  int64_t count_;
  double typical_score_;
  double squares_ = 0;
  double worst_ = 0;
};

}  // namespace

double top_k_error(const Tensor& scores, int64_t axis, bool largest, const Tensor& indices) {
  if (indices.size() == 0 || scores.size() == 0) return 0;
  const auto place = scores.dims.begin() + (axis < 0 ? axis + std::ssize(scores.dims) : axis);
  const int64_t length = *place;
  const int64_t inner = element_count(Dims(place + 1, scores.dims.end()));
  const int64_t rows = scores.size() / length;
  const int64_t k = indices.size() / rows;

  TopKSums sums;
  std::vector<double> row(length);
  std::vector<double> chosen(k);
  Dims positions(k);
  for (int64_t r = 0; r < rows; ++r) {
    const auto at = [&](int64_t size, int64_t i) {
      return (r / inner * size + i) * inner + r % inner;
    };
    for (int64_t i = 0; i < length; ++i) {
      const double score = to_double(scores.get(at(length, i)));
      row[i] = (largest ? 1 : -1) * (std::isnan(score) ? INFINITY : score);
    }
    for (int64_t i = 0; i < k; ++i) positions[i] = to_integer(indices.get(at(k, i)));
    if (!are_distinct_and_below(positions, length)) return INFINITY;
    for (int64_t i = 0; i < k; ++i) chosen[i] = row[positions[i]];
    sums.add(row, chosen);
  }
  // Integers are exact, and so never nearly tie.
  return is_float(scores.dtype) || sums.by_place == 0 ? sums.error() : INFINITY;
}

double suppression_error(const Suppression& problem, const Tensor& indices) {
  const Dims& dims = problem.scores.dims;
  const int64_t count = indices.size() / 3;
  std::vector<Dims> kept(dims[0] * dims[1]);
  double norm = 0;
  for (int64_t i = 0; i < count; ++i) {
    std::array<int64_t, 3> at = {};
    for (int axis = 0; axis < 3; ++axis) {
      at[axis] = to_integer(indices.get(3 * i + axis));
      if (at[axis] < 0 || at[axis] >= dims[axis]) return INFINITY;
    }
    const int64_t row = at[0] * dims[1] + at[1];
    kept[row].push_back(at[2]);
    const double score = to_double(problem.scores.get(row * dims[2] + at[2]));
    if (std::isfinite(score)) norm += square(score);
  }

  const auto boxes = static_cast<double>(std::max<int64_t>(count, 1));
  const double typical = norm > 0 ? std::sqrt(norm / boxes) : largest_magnitude(problem.scores);
  SuppressionJudge judge(problem, typical > 0 ? typical : 1);
  for (int64_t row = 0; row < std::ssize(kept); ++row) {
    if (!are_distinct_and_below(kept[row], dims[2])) return INFINITY;
    judge.add(row, kept[row]);
  }
  return judge.error(boxes);
}

}  // namespace quench
