#pragma once

#include <quench/precision.h>

#include <span>
#include <vector>

namespace quench {

/// How the magnitudes of a tensor's elements are spread. Zeros, which any scale keeps, and what is
/// not finite are left out.
class Histogram {
 public:
  void add(std::span<const float> values);
  /// The magnitude at which to clip; 0 if nothing was counted.
  double threshold(Calibration method) const;
  /// The relative L2 error of clipping there, and rounding the rest.
  double error_at(double threshold, Precision precision) const;

 private:
  void widen_to(float magnitude);

  std::vector<double> counts_;
  double width_ = 0;  ///< Of a bin.
  float largest_ = 0;
  bool has_negatives_ = false;
};

}  // namespace quench
