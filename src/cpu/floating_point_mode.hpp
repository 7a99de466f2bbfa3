#pragma once

#include <cfenv>

namespace tileattn::cpu {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Otherwise a
/// row's bits would depend on the mode of whichever thread computed it.
class DefaultFloatingPointMode {
 public:
  DefaultFloatingPointMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPointMode() { std::fesetenv(&saved_); }
  DefaultFloatingPointMode(const DefaultFloatingPointMode&) = delete;
  DefaultFloatingPointMode& operator=(const DefaultFloatingPointMode&) = delete;

 private:
  std::fenv_t saved_{};
};

}  // namespace tileattn::cpu
