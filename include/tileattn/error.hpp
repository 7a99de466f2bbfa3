#pragma once

#include <stdexcept>
#include <string>

namespace tileattn {

/// The only exception that tileattn throws. Invalid input throws before anything is written.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    value,    ///< a shape, layout or option that is not accepted (Python: ValueError)
    type,     ///< an element type that is not accepted (Python: TypeError)
    runtime,  ///< the driver, the compiler or the GPU failed (Python: RuntimeError)
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace tileattn
