#include "engine/settings.h"

#include "base/error.h"
#include "engine/names.h"

namespace quench {

void check_settings(const Settings& settings) {
  if (settings.precision == Precision::int8) {
    fail("int8 precision is not supported in this release. Use fp16");
  }
  if (settings.effort < 0 || settings.effort > 5) {
    fail("the effort is {}, but must be from 0 to 5", settings.effort);
  }
  for (const Profile& profile : settings.profiles) {
    for (const auto& [name, range] : profile) {
      if (range.min.size() != range.opt.size() || range.max.size() != range.opt.size()) {
        fail("the shapes given for input \"{}\" differ in rank: min {}, opt {}, max {}", name,
             shape_text(range.min), shape_text(range.opt), shape_text(range.max));
      }
    }
  }
}

}  // namespace quench
