// append_kv, on views that Python describes or straight on torch's tensors.
#include <cstdint>

#include "binding.hpp"
#include "core/validate/views.hpp"
#include "paging.hpp"
#include "scalars.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

struct AppendCall {
  /// From the fields of a tileattn._ops.call.Append and of a Paging.
  AppendCall(ViewReader& reader, const nb::tuple& fields, const nb::tuple& paging_fields)
      : k_cache(reader.read(fields[0])),
        v_cache(reader.read(fields[1])),
        k(reader.read(fields[2])),
        v(reader.read(fields[3])),
        paging(reader.read_paging(paging_fields)) {
    if (fields[4].is_none()) return;
    options.rotary = Rotary{.cos = reader.read(fields[4]),
                            .sin = reader.read(fields[5]),
                            .interleaved = fields[6].is(Py_True)};
  }

  void run(void* stream) {
    options.stream = stream;
    const nb::gil_scoped_release unlocked;
    append_kv(k_cache, v_cache, k, v, paging, options);
  }

  View k_cache, v_cache;
  ConstView k, v;
  Paging paging;
  AppendOptions options;
};

void append_views(const nb::tuple& fields, const nb::tuple& paging, std::uintptr_t stream) {
  ViewReader reader(nullptr);
  AppendCall(reader, fields, paging).run(to_pointer(stream));
}

/// False, with nothing written, if the caller must take the way through views.
bool append_tensors(const Exchange& exchange, const nb::tuple& fields, const nb::tuple& paging) {
  if (exchange.is_in_a_mode()) return false;
  ViewReader reader(&exchange);
  AppendCall call(reader, fields, paging);
  if (!reader.described_all() || !is_addressable(call.k) || !is_addressable(call.v) ||
      !exchange.is_writable(fields[0]) || !exchange.is_writable(fields[1])) {
    return false;
  }
  call.run(exchange.current_stream(call.k_cache.device));
  exchange.note_write(fields[0]);
  exchange.note_write(fields[1]);
  return true;
}

}  // namespace

void bind_append(nb::module_& module) {
  module.def("append_kv", append_views, "append"_a, "paging"_a, "stream"_a);
  module.def("append_kv_of_tensors", append_tensors);
}

}  // namespace tileattn::python
