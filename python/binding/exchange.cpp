#include "exchange.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/shared_library.hpp"

namespace tileattn::python {
namespace {

constexpr const char* kTorchLibrary = "libtorch_cpu.so";
constexpr const char* kCapsuleName = "dlpack_exchange_api";

const DLPackExchangeAPI* find_table(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
}

std::optional<DType> dtype_of(const DLTensor& tensor) {
  const auto [code, bits, lanes] = tensor.dtype;
  for (const DTypeInfo& info : kDTypes) {
    if (info.dlpack_code == code && info.bytes * CHAR_BIT == bits && lanes == 1) return info.dtype;
  }
  return std::nullopt;
}

std::optional<Device> device_of(const DLTensor& tensor) {
  if (tensor.device.device_type == kDLCUDA) return Device::cuda(tensor.device.device_id);
  if (tensor.device.device_type == kDLCPU) return Device::cpu();
  return std::nullopt;
}

/// The elements from the first to the last, gaps included. Torch has no negative strides.
std::int64_t span_of(const DLTensor& tensor) {
  std::int64_t span = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return span;
}

/// With the three leading axes in the `model`'s order, unless it repeats along one of them.
Axes strides_like(const DLTensor& model, const View& contiguous) {
  std::array inner_first{2, 1, 0};
  const auto repeats = [&](int axis) { return model.strides[axis] == 0 && model.shape[axis] > 1; };
  Axes strides = contiguous.strides;
  if (std::ranges::any_of(inner_first, repeats)) return strides;
  std::ranges::sort(inner_first, {},
                    [&](int axis) { return std::pair(model.strides[axis], -axis); });
  std::int64_t step = contiguous.shape[3];
  for (const int axis : inner_first)
    strides[axis] = std::exchange(step, step * contiguous.shape[axis]);
  return strides;
}

nb::object to_tuple(const Axes& axes) {
  nb::object tuple = nb::steal(PyTuple_New(axes.rank()));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < axes.rank(); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(axes[axis]).release().ptr());
  }
  return tuple;
}

/// In a third less time than nanobind's own call, which checks the lock and converts the arguments.
template <class... Objects>
nb::object call(nb::handle function, const Objects&... objects) {
  const std::array<PyObject*, sizeof...(Objects)> arguments{objects.ptr()...};
  nb::object result =
      nb::steal(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

nb::object read_property(nb::handle property, nb::handle object) {
  const auto get =
      reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(property.ptr()), Py_tp_descr_get));
  nb::object value = nb::steal(get(property.ptr(), object.ptr(), nullptr));
  if (!value.is_valid()) throw nb::python_error();
  return value;
}

}  // namespace

Exchange::Exchange(nb::handle capsule, nb::handle torch, nb::object new_on_gpu,
                   nb::object current_gpu)
    : table_(find_table(capsule)),
      tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      is_inference_mode_enabled_(torch.attr("is_inference_mode_enabled")),
      is_autocast_enabled_(torch.attr("_C").attr("_is_any_autocast_enabled")),
      count_dispatch_modes_(torch.attr("_C").attr("_len_torch_dispatch_stack")),
      is_jit_tracing_(torch.attr("_C").attr("_is_tracing")),
      increment_version_(torch.attr("autograd").attr("graph").attr("increment_version")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")),
      level_name_(nb::steal(PyUnicode_InternFromString("_current_level"))),
      new_on_gpu_(std::move(new_on_gpu)),
      current_gpu_(std::move(current_gpu)),
      new_empty_(tensor_type_.attr("new_empty")),
      new_empty_strided_(tensor_type_.attr("new_empty_strided")),
      is_neg_(tensor_type_.attr("is_neg")),
      is_inference_(tensor_type_.attr("is_inference")),
      requires_grad_(tensor_type_.attr("requires_grad")),
      implementation_(tensor_type_.attr("_cdata")) {
  if (!understands(capsule)) throw nb::type_error("expected torch's DLPack 1 exchange table");
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    dtypes_.at(i) = nb::getattr(torch, kDTypes.at(i).framework_name, nb::none());
  }
  const runtime::SharedLibrary library(kTorchLibrary);
  storage_bytes_ = library.function<TensorQuery>("aoti_torch_get_storage_size");
  storage_offset_ = library.function<TensorQuery>("aoti_torch_get_storage_offset");
}

bool Exchange::understands(nb::handle capsule) {
  return find_table(capsule) != nullptr && runtime::SharedLibrary::is_loaded(kTorchLibrary);
}

Exchange Exchange::with_heads_first() const {
  Exchange copy = *this;
  copy.has_heads_first_ = true;
  return copy;
}

bool Exchange::is_in_a_mode() const {
  return PyLong_AsLong(nb::getattr(forward_ad_, level_name_).ptr()) >= 0 ||
         call(is_autocast_enabled_).is(Py_True) || call(is_jit_tracing_).is(Py_True) ||
         PyLong_AsLong(call(count_dispatch_modes_).ptr()) > 0;
}

bool Exchange::is_tensor(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool Exchange::has_plain_type(nb::handle object) const {
  return object.type().is(tensor_type_) || object.type().is(parameter_type_);
}

Axes Exchange::reordered(Axes axes) const {
  if (has_heads_first_ && axes.rank() == 4) std::swap(axes[1], axes[2]);
  return axes;
}

std::optional<View> Exchange::to_view(const DLTensor& tensor) const {
  const auto dtype = dtype_of(tensor);
  const auto device = device_of(tensor);
  if (!dtype || !device || tensor.ndim > Axes::kMaxRank) return std::nullopt;
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  auto* base = static_cast<std::byte*>(tensor.data);
  return View{.data = base == nullptr ? nullptr : base + tensor.byte_offset,
              .dtype = *dtype,
              .shape = reordered(Axes(std::span(tensor.shape, rank))),
              .strides = reordered(Axes(std::span(tensor.strides, rank))),
              .device = *device};
}

std::optional<View> Exchange::view_of(nb::handle tensor) const {
  // DLPack shows a tensor's memory only, so all that torch keeps beside it is ruled out here.
  const bool is_plain =
      has_plain_type(tensor) &&
      (read_property(requires_grad_, tensor).is(Py_False) || call(is_grad_enabled_).is(Py_False)) &&
      call(is_neg_, tensor).is(Py_False);
  const auto borrowed = is_plain ? borrow(tensor) : std::nullopt;
  return borrowed && fits_storage(tensor, *borrowed) ? to_view(*borrowed) : std::nullopt;
}

bool Exchange::fits_storage(nb::handle tensor) const {
  const auto borrowed = has_plain_type(tensor) ? borrow(tensor) : std::nullopt;
  return borrowed && fits_storage(tensor, *borrowed);
}

bool Exchange::fits_storage(nb::handle tensor, const DLTensor& borrowed) const {
  const std::int64_t span = span_of(borrowed);
  if (span == 0) return true;
  // Torch's C interface takes the address of an at::Tensor, whose only member is this pointer.
  void* implementation = PyLong_AsVoidPtr(read_property(implementation_, tensor).ptr());
  std::int64_t bytes = 0;
  std::int64_t offset = 0;
  if (storage_bytes_(&implementation, &bytes) != 0) return false;
  if (storage_offset_(&implementation, &offset) != 0) return false;
  const std::int64_t element = borrowed.dtype.bits / CHAR_BIT;
  const auto address = reinterpret_cast<std::uintptr_t>(borrowed.data) + borrowed.byte_offset;
  const bool is_allocated = std::cmp_not_equal(address, offset * element);
  return is_allocated && (offset + span) * element <= bytes;
}

bool Exchange::is_writable(nb::handle tensor) const {
  return is_inference_(tensor).is(Py_False) || is_inference_mode_enabled_().is(Py_True);
}

std::optional<DLTensor> Exchange::borrow(nb::handle tensor) const {
  DLTensor borrowed{};
  if (table_->dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  return borrowed.strides == nullptr ? std::nullopt : std::optional(borrowed);
}

bool Exchange::is_current(int gpu) const {
  static const bool is_the_only_one = runtime::gpu_count() == 1;
  return is_the_only_one || PyLong_AsLong(call(current_gpu_).ptr()) == gpu;
}

std::pair<nb::object, View> Exchange::allocate(nb::handle like, Device device, DType dtype,
                                               const Axes& shape) const {
  const nb::handle torch_dtype = dtypes_.at(static_cast<std::size_t>(dtype));
  View layout = View::contiguous(nullptr, dtype, reordered(shape));
  const auto model = has_heads_first_ && shape.rank() == 4 ? borrow(like) : std::nullopt;
  if (model) layout.strides = strides_like(*model, layout);
  // Going round torch's dispatcher saves a tenth of the whole call.
  const bool is_direct = !new_on_gpu_.is_none() && device.kind == Device::Kind::cuda &&
                         !layout.empty() && is_current(device.index);
  const nb::object sizes = to_tuple(layout.shape);
  const nb::object strides = to_tuple(layout.strides);
  nb::object tensor;
  if (is_direct) {
    tensor = call(new_on_gpu_, sizes, strides, torch_dtype);
  } else if (model) {
    tensor = new_empty_strided_(like, sizes, strides, nb::arg("dtype") = torch_dtype);
  } else {
    tensor = new_empty_(like, sizes, nb::arg("dtype") = torch_dtype);
  }
  const auto borrowed = tensor.type().is(tensor_type_) ? borrow(tensor) : std::nullopt;
  const std::optional<View> view = borrowed ? to_view(*borrowed) : std::nullopt;
  if (!view) throw nb::type_error("torch allocated an output that is not a plain tensor");
  return {std::move(tensor), *view};
}

void* Exchange::current_stream(Device device) const {
  void* stream = nullptr;
  if (device.kind == Device::Kind::cuda &&
      table_->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace tileattn::python
