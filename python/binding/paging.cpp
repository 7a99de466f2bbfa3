#include "paging.hpp"

#include "core/validate/views.hpp"

namespace tileattn::python {

View ViewReader::read(nb::handle array) {
  if (exchange_ == nullptr) return nb::cast<const View&>(array);
  const std::optional<View> view = exchange_->view_of(array);
  if (view && is_aligned(*view)) return *view;
  described_all_ = false;
  return {};
}

std::optional<ConstView> ViewReader::read_optional(nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return read(array);
}

Paging ViewReader::read_paging(const nb::tuple& fields) {
  return {.seqlens_k = read(fields[0]),
          .page_table = read_optional(fields[1]),
          .cu_seqlens = read_optional(fields[2]),
          .check = fields[3].is(Py_True)};
}

}  // namespace tileattn::python
