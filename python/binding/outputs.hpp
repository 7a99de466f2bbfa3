// What a call writes: its results and its workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "call.hpp"
#include "core/problem.hpp"
#include "exchange.hpp"

namespace tileattn::python {

/// Python allocates a workspace as floats.
inline std::int64_t floats_for(std::size_t bytes) {
  return static_cast<std::int64_t>((bytes + sizeof(float) - 1) / sizeof(float));
}

/// Empty for null.
inline std::span<std::byte> bytes_of(const View* floats) {
  if (floats == nullptr) return {};
  return {static_cast<std::byte*>(floats->data), floats->shape[0] * sizeof(float)};
}

/// A workspace from torch. It may be freed once the call is queued, since torch reuses memory only
/// in stream order.
struct Workspace {
  Workspace(const Exchange& exchange, const Call& call, Device device, std::size_t size);

  nb::object tensor;
  std::span<std::byte> bytes;
};

/// The results of a forward call on torch's tensors.
class Outputs {
 public:
  /// Takes the call's `out` or allocates one, and enters all in `problem` and `options`. Nothing
  /// if the caller must go through views.
  static std::optional<Outputs> prepare(const Exchange& exchange, const Call& call,
                                        const Inputs& inputs, AttentionOptions& options,
                                        Problem& problem);

  /// What the call returns, once it is queued.
  nb::object finish(const Exchange& exchange);

 private:
  nb::object out_;
  nb::object lse_;
  nb::object saved_;
  bool is_given_ = false;
};

}  // namespace tileattn::python
