#include "core/shape.hpp"

#include <cstdint>

#include "binding.hpp"
#include "cuda/forward/attention.hpp"
#include "device/shared/variant.hpp"

namespace tileattn::python {

void bind_shape(nb::module_& module) {
  using std::int64_t;
  nb::class_<Shape>(module, "Shape")
      .def("__init__",
           [](Shape* shape, nb::handle dtype, int64_t batch, int64_t seq_q, int64_t seq_k,
              int64_t heads, int64_t kv_heads, int64_t dim, bool causal) {
             new (shape) Shape{to_dtype(dtype), batch, seq_q, seq_k, heads, kv_heads, dim, causal};
             problem_of(*shape);
           })
      .def_prop_ro("d_head", [](const Shape& shape) { return device::native_head_dim(shape.dim); })
      .def_prop_ro("is_decoded",
                   [](const Shape& shape) { return cuda::is_decoded(problem_of(shape), {}); })
      .def_prop_ro("flops", [](const Shape& shape) { return useful_flops(problem_of(shape)); });
}

}  // namespace tileattn::python
