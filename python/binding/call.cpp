#include "call.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <variant>

#include "core/views.hpp"

namespace tileattn::python {
namespace {

std::vector<std::string_view> call_fields() {
  std::vector<std::string_view> fields{"q", "k", "v"};
  for (const Option& option : option_table()) fields.push_back(option.name);
  fields.insert(fields.end(), {"kind", "return_lse", "return_max_scores", "out"});
  return fields;
}

/// `side` says which part of the argument is meant, if not all of it.
[[noreturn]] void refuse_kind(Argument name, nb::handle value, std::string_view accepted,
                              std::string_view side = "") {
  const nb::str brief(nb::module_::import_("reprlib").attr("repr")(value));
  refuse_type(name, side, " is ", brief.c_str(), ", but it must be ", accepted);
}

/// `kind` is a class in the module `numbers`, with which NumPy registers its scalars. A tensor is
/// no number even if it has one element, because reading it would wait for its device.
bool is_number(nb::handle value, const char* kind) {
  if (PyLong_CheckExact(value.ptr())) return true;
  return !PyBool_Check(value.ptr()) &&
         nb::isinstance(value, nb::module_::import_("numbers").attr(kind));
}

/// With its module, which nb::inst_name() leaves out of a static type's.
std::string type_name_of(nb::handle value) {
  const nb::handle type = value.type();
  return nb::str("{}.{}").format(type.attr("__module__"), type.attr("__name__")).c_str();
}

double to_real(Argument name, nb::handle value,
               std::string_view accepted = "a real number or None") {
  // The scalars of ml_dtypes are NumPy's too, but not registered as numbers.
  if (!PyFloat_Check(value.ptr()) && !is_number(value, "Real") &&
      !type_name_of(value).starts_with("ml_dtypes.")) {
    refuse_kind(name, value, accepted);
  }
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_OverflowError) == 0) throw nb::python_error();
    PyErr_Clear();
    refuse(name, " is too large for a float, but it must be finite");
  }
  return real;
}

std::int64_t to_integer(Argument name, nb::handle value,
                        std::string_view accepted = "an integer or None",
                        std::string_view side = "") {
  if (!is_number(value, "Integral")) refuse_kind(name, value, accepted, side);
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) refuse(name, side, " is beyond ±2^63, but it must fit in 64 bits");
  if (integer == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return integer;
}

/// Takes a bool of Python or of NumPy.
bool to_flag(Argument name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  if (!type_name_of(value).starts_with("numpy.bool")) {
    refuse_kind(name, value, "True or False");
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

bool takes_none(Option::Kind kind) {
  return kind != Option::Kind::flag && kind != Option::Kind::probability &&
         kind != Option::Kind::required_tensor;
}

}  // namespace

bool stands_for_a_number(const ConstView& view, Device device) {
  return view.shape.rank() == 0 && view.data != nullptr && !on_gpu(view) &&
         device.kind == Device::Kind::cuda;
}

View ViewReader::read(nb::handle array) {
  if (exchange_ == nullptr) return nb::cast<const View&>(array);
  if (is_described_ && !array.is(last_array_)) {
    const std::optional<View> view = exchange_->view_of(array);
    is_described_ = view && is_aligned(*view);
    last_array_ = array;
    if (view) last_view_ = *view;
  }
  return last_view_;
}

std::optional<View> ViewReader::read_optional(nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return read(array);
}

View ViewReader::read_captured(nb::handle array) {
  const View view = read(array);
  // Python widens these. One without axes may have to be read as a number.
  const bool is_narrow = is_floating_point(view.dtype) && view.dtype != DType::fp32;
  if (view.dtype == DType::e4m3 || (is_narrow && view.shape.rank() == 0)) is_described_ = false;
  return view;
}

bool ViewReader::is_array(nb::handle value) const {
  return exchange_ != nullptr ? exchange_->is_tensor(value) : nb::isinstance<View>(value);
}

Fp8Scale ViewReader::read_scale(Argument name, nb::handle value, Device device) {
  if (value.is_none()) return {};
  if (!is_array(value))
    return to_real(name, value, "a real number, a float32 array of the inputs' framework or None");
  const ConstView scales = read(value);
  if (is_described_ && scales.dtype == DType::fp32 && stands_for_a_number(scales, device)) {
    return double{*static_cast<const float*>(scales.data)};
  }
  return scales;
}

Signature::Signature(const std::vector<std::string_view>& names) : size(names.size()) {
  const auto place_of = [&](std::string_view name) -> std::size_t {
    return std::ranges::find(names, name) - names.begin();
  };
  const std::array others{std::pair("kind", &kind),
                          std::pair("q", &q),
                          std::pair("k", &k),
                          std::pair("v", &v),
                          std::pair("return_lse", &return_lse),
                          std::pair("return_max_scores", &return_max_scores),
                          std::pair("out", &out)};
  for (const auto& [name, place] : others) {
    *place = place_of(name);
    if (*place == size) refuse("a signature lacks ", name);
  }
  for (const Option& option : option_table()) {
    if (place_of(option.name) < size) options.emplace_back(option, place_of(option.name));
  }
  if (others.size() + options.size() != size) refuse("a parameter is not in the table of options");
}

const Signature& Signature::of_call() {
  static const Signature signature(call_fields());
  return signature;
}

Call::Call(const nb::tuple& values, const Exchange* exchange, const Signature& signature)
    : ViewReader(exchange), is_traced_(&signature == &Signature::of_call()) {
  if (values.size() != signature.size) throw nb::type_error("expected a value for each name");
  const auto at = [&](std::size_t place) -> nb::handle {
    return PyTuple_GetItem(values.ptr(), static_cast<Py_ssize_t>(place));
  };
  kind_ = static_cast<CallKind>(nb::cast<int>(at(signature.kind)));
  returns_lse = to_flag("return_lse", at(signature.return_lse));
  returns_max_scores = to_flag("return_max_scores", at(signature.return_max_scores));
  q_array = at(signature.q);
  q_ = read(q_array);
  k_ = read(at(signature.k));
  v_ = read(at(signature.v));
  out_array = at(signature.out);
  if (!out_array.is_none()) out = read(out_array);

  Dropout dropout;
  const auto owners = std::tie(options, dropout, packing_, paging_);
  for (const auto& entry : signature.options) {
    const Option& option = entry.first;
    const nb::handle value = at(entry.second);
    if (value.is_none() && (takes_none(option.kind) || (option.calls & kind_) == 0)) continue;
    std::visit(
        [&]<class Value, class Owner>(Value Owner::* member) {
          read_option(option, value, std::get<Owner&>(owners).*member);
        },
        option.member);
  }
  if (dropout.probability != 0) {
    options.dropout = dropout;
    if (dropout.seed.data == nullptr) is_described_ = false;  // Python draws it
  }
}

void Call::read_option(const Option& option, nb::handle value, bool& flag) {
  flag = to_flag(option.name, value);
}

void Call::read_option(const Option& /*option*/, nb::handle value, double& probability) {
  // Python checks a value of any other type before it passes views.
  const bool is_plain = PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr());
  if ((exchange_ != nullptr && !is_plain) || !nb::try_cast(value, probability)) {
    is_described_ = false;
  }
}

void Call::read_option(const Option& option, nb::handle value, std::optional<double>& real) {
  real = to_real(option.name, value);
}

void Call::read_option(const Option& option, nb::handle value,
                       std::optional<std::int64_t>& integer) {
  integer = to_integer(option.name, value);
}

void Call::read_option(const Option& /*option*/, nb::handle value, ConstView& tensor) {
  tensor = read(value);
}

void Call::read_option(const Option& option, nb::handle value, std::optional<ConstView>& tensor) {
  tensor = read(value);
  // Python converts the other 16-bit float to fp32.
  const bool is_readable = tensor->dtype == inputs().out_dtype() || tensor->dtype == DType::fp32;
  if (option.elements == Option::Elements::logits && !is_readable) is_described_ = false;
}

void Call::read_option(const Option& option, nb::handle value, Offset& offset) {
  if (!is_array(value)) {
    offset = to_integer(option.name, value, "an integer, an array like q or None");
    return;
  }
  const ConstView offsets = read(value);
  const bool is_scalar = stands_for_a_number(offsets, q_.device);
  if (is_scalar && offsets.dtype == DType::int64) {
    offset = *static_cast<const std::int64_t*>(offsets.data);
  } else if (is_scalar && offsets.dtype == DType::int32) {
    offset = std::int64_t{*static_cast<const std::int32_t*>(offsets.data)};
  } else {
    offset = offsets;
  }
}

void Call::read_option(const Option& option, nb::handle value, Window& window) {
  if ((!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) || nb::len(value) != 2) {
    refuse_kind(option.name, value, "a pair (left, right) or None");
  }
  const auto side = [&](nb::handle keys, std::string_view which) -> std::optional<std::int64_t> {
    if (keys.is_none()) return std::nullopt;
    return to_integer(option.name, keys, "an integer or None", which);
  };
  window = {.left = side(value[0], "'s left side"), .right = side(value[1], "'s right side")};
}

void Call::read_option(const Option& /*option*/, nb::handle value, KernelChoice& config) {
  config = to_kernel_choice(value);
}

void Call::read_option(const Option& option, nb::handle value, Fp8Scale& scale) {
  scale = read_scale(option.name, value, q_.device);
}

void Call::read_option(const Option& option, nb::handle value, Function& function) {
  std::optional<Trace> trace = read_trace(option, value);
  if (trace) function = trace->function();
  if (&function == &options.score_mod) score_trace = std::move(trace);
}

void Call::read_option(const Option& option, nb::handle value, std::optional<BlockMask>& mask) {
  if (const std::optional<Trace> trace = read_trace(option, value)) mask = trace->block_mask();
}

std::optional<Trace> Call::read_trace(const Option& option, nb::handle value) {
  if (!is_traced_) is_described_ = false;
  if (!is_described_) return std::nullopt;
  Trace trace(option.name, value, *this, q_.device);
  return is_described_ ? std::optional(std::move(trace)) : std::nullopt;
}

void bind_options(nb::module_& module) {
  static constexpr std::array kKinds{"tensor",        "required_tensor", "offset", "flag",
                                     "optional_flag", "integer",         "real",   "probability",
                                     "window",        "config",          "scale",  "function"};
  static constexpr std::array kElements{"", "logits", "indices", "booleans", "int64", "fp32"};
  nb::class_<Option>(module, "Option")
      .def_ro("name", &Option::name)
      .def_prop_ro("kind", [](const Option& row) { return kKinds.at(static_cast<int>(row.kind)); })
      .def_ro("calls", &Option::calls)
      .def_prop_ro("elements",
                   [](const Option& row) { return kElements.at(static_cast<int>(row.elements)); })
      .def_ro("has_gradient", &Option::has_gradient);
  module.attr("OPTIONS") = std::vector(option_table().begin(), option_table().end());
  module.attr("CALL_FIELDS") = call_fields();
  module.attr("CALL_KINDS") = nb::make_tuple(+kDenseCall, +kPackedCall, +kPagedCall);
}

}  // namespace tileattn::python
