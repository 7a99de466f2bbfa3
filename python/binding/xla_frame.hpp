// A call through XLA's foreign function interface. Only what its version 0.1 has is used, so one
// build serves every jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "tileattn/view.hpp"

// Some members have the name of their type, which C allows and a pedantic GCC does not.
__extension__ extern "C" {
#include <xla/c_api.h>
}

namespace tileattn::python {

/// Buffers go by name: the attributes "operands" and "results" list theirs, between spaces.
class XlaFrame {
 public:
  XlaFrame(const XLA_FFI_CallFrame& frame, Device::Kind kind);

  /// An operand or a result. XLA's buffers are row-major.
  [[nodiscard]] std::optional<View> find(std::string_view name) const;
  [[nodiscard]] View at(std::string_view name) const;

  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view name) const;
  [[nodiscard]] std::optional<double> real(std::string_view name) const;
  [[nodiscard]] std::optional<std::string_view> text(std::string_view name) const;

  /// Null on the CPU.
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  /// Null if there is none of that name.
  [[nodiscard]] const void* attribute(std::string_view name, XLA_FFI_AttrType type) const;

  template <class Number>
  [[nodiscard]] std::optional<Number> scalar(std::string_view name, XLA_FFI_DataType dtype) const;

  const XLA_FFI_CallFrame& frame_;
  void* stream_ = nullptr;
  Device device_;
};

/// What a handler does with the frame that XLA gives it. It answers a query for its version, and
/// otherwise calls `run`, whose exceptions become XLA's errors.
XLA_FFI_Error* handle_frame(XLA_FFI_CallFrame& frame, Device::Kind kind,
                            void (*run)(const XlaFrame&)) noexcept;

}  // namespace tileattn::python
