#include "engine/accuracy/histogram.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"

namespace quench {
namespace {

/// At least half of them are in use.
constexpr size_t bins = 4096;

using Counts = std::span<const double>;

/// The squared error, in bins, of clipping after `kept` of them and rounding the rest.
double squared_error(Counts counts, size_t kept, size_t levels) {
  const double step = static_cast<double>(kept) / static_cast<double>(levels - 1);
  double error = 0;
  for (size_t bin = 0; bin < counts.size(); ++bin) {
    const double beyond = static_cast<double>(bin) + 0.5 - static_cast<double>(kept);
    error += counts[bin] * (beyond > 0 ? beyond * beyond : step * step / 12);
  }
  return error;
}

/// The Kullback-Leibler divergence of the clipped distribution from the kept bins, once each
/// level has spread its count evenly over those of its bins that are in use.
double divergence(Counts counts, size_t kept, size_t levels) {
  const double inside = std::accumulate(counts.begin(), counts.begin() + kept, 0.0);
  const double clipped = std::accumulate(counts.begin() + kept, counts.end(), 0.0);
  double sum = 0;
  for (size_t level = 0; level < levels; ++level) {
    const size_t first = level * kept / levels;
    const Counts part = counts.subspan(first, (level + 1) * kept / levels - first);
    const auto used = static_cast<double>(part.size() - std::ranges::count(part, 0.0));
    const double q = std::accumulate(part.begin(), part.end(), 0.0) / std::max(used, 1.0) / inside;
    // Chance alone makes the counts this uneven. With few samples that would favour clipping.
    sum -= std::max(used - 1, 0.0) / (2 * inside);
    for (size_t i = 0; i < part.size(); ++i) {
      const double p = (part[i] + (first + i + 1 == kept ? clipped : 0)) / (inside + clipped);
      if (p > 0) sum += q > 0 ? p * std::log(p / q) : INFINITY;
    }
  }
  return sum;
}

}  // namespace

void Histogram::widen_to(float magnitude) {
  largest_ = std::max(largest_, magnitude);
  if (counts_.empty()) {
    counts_.resize(bins);
    width_ = static_cast<double>(magnitude) / bins;
  }
  for (; width_ * bins < magnitude; width_ *= 2) {
    for (size_t bin = 0; bin < bins / 2; ++bin)
      counts_[bin] = counts_[2 * bin] + counts_[2 * bin + 1];
    std::fill(counts_.begin() + bins / 2, counts_.end(), 0);
  }
}

void Histogram::add(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    has_negatives_ |= value < 0;
  }
  if (largest == 0) return;
  widen_to(largest);
  const double per_unit = 1 / width_;
  for (const float value : values) {
    if (value == 0 || !std::isfinite(value)) continue;
    counts_[std::min(static_cast<size_t>(std::abs(value) * per_unit), bins - 1)] += 1;
  }
}

double Histogram::threshold(Calibration method) const {
  if (counts_.empty() || method == Calibration::min_max) return largest_;
  const size_t used = std::min(static_cast<size_t>(largest_ / width_) + 1, bins);
  const Counts counts = Counts(counts_).first(used);
  const size_t levels = has_negatives_ ? 128 : 256;
  const auto loss = method == Calibration::entropy ? divergence : squared_error;
  // With one bin to a level nothing would seem to be lost, however much was clipped.
  const size_t fewest = method == Calibration::entropy ? 2 * levels : levels / 4;
  constexpr size_t stride = 8;
  size_t best = used;
  double least = loss(counts, used, levels);
  for (size_t kept = used - stride; kept >= fewest; kept -= stride) {
    if (const double lost = loss(counts, kept, levels); lost < least) {
      least = lost;
      best = kept;
    }
  }
  return std::min<double>(static_cast<double>(best) * width_, largest_);
}

double Histogram::error_at(double threshold, Precision precision) const {
  const bool is_fp8 = precision == Precision::fp8;
  const double step = threshold / (is_fp8 ? largest_e4m3 : has_negatives_ ? 127 : 255);
  double error = 0;
  double norm = 0;
  for (size_t bin = 0; bin < counts_.size(); ++bin) {
    const double value = (static_cast<double>(bin) + 0.5) * width_;
    const double code =
        is_fp8 ? round_to_e4m3(static_cast<float>(value / step)) : std::round(value / step);
    const double lost = value - std::min(code * step, threshold);
    error += counts_[bin] * lost * lost;
    norm += counts_[bin] * value * value;
  }
  return norm > 0 ? std::sqrt(error / norm) : 0;
}

}  // namespace quench
