// What the calls on a KV cache share.
#pragma once

#include <optional>

#include "binding.hpp"
#include "exchange.hpp"
#include "tileattn/paged.hpp"

namespace tileattn::python {

/// Reads torch's tensors if there is an `exchange`, and else Views.
class ViewReader {
 public:
  explicit ViewReader(const Exchange* exchange) : exchange_(exchange) {}

  View read(nb::handle array);
  std::optional<ConstView> read_optional(nb::handle array);

  /// From the fields of a tileattn._ops.call.Paging.
  Paging read_paging(const nb::tuple& fields);

  /// False if some tensor had no usable view. Nothing that was read may then be relied on.
  [[nodiscard]] bool described_all() const { return described_all_; }

 private:
  const Exchange* exchange_;
  bool described_all_ = true;
};

}  // namespace tileattn::python
