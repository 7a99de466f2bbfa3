#include "scalars.hpp"

#include "util/text.hpp"

namespace tileattn::python {
namespace {

[[noreturn]] void refuse_kind(std::string_view name, nb::handle value, std::string_view accepted) {
  const nb::str brief(nb::module_::import_("reprlib").attr("repr")(value));
  refuse_type(name, " is ", brief.c_str(), ", but it must be ", accepted);
}

/// `kind` is a class in the module `numbers`, with which NumPy registers its scalars.
bool is_number(nb::handle value, const char* kind) {
  if (PyLong_CheckExact(value.ptr())) return true;
  return !PyBool_Check(value.ptr()) &&
         nb::isinstance(value, nb::module_::import_("numbers").attr(kind));
}

}  // namespace

std::optional<double> to_real(std::string_view name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!PyFloat_Check(value.ptr()) && !is_number(value, "Real")) {
    refuse_kind(name, value, "a real number or None");
  }
  const double real = PyFloat_AsDouble(value.ptr());
  if (real == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_OverflowError) == 0) throw nb::python_error();
    PyErr_Clear();
    refuse(name, " is too large for a float, but it must be finite");
  }
  return real;
}

std::optional<std::int64_t> to_integer(std::string_view name, nb::handle value,
                                       std::string_view accepted) {
  if (value.is_none()) return std::nullopt;
  if (!is_number(value, "Integral")) refuse_kind(name, value, accepted);
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) refuse(name, " is beyond ±2^63, but it must fit in 64 bits");
  if (integer == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return integer;
}

Window to_window(nb::handle window) {
  if (window.is_none()) return {};
  if ((!PyTuple_Check(window.ptr()) && !PyList_Check(window.ptr())) || nb::len(window) != 2) {
    refuse_kind("window", window, "a pair (left, right) or None");
  }
  return {.left = to_integer("window's left side", window[0]),
          .right = to_integer("window's right side", window[1])};
}

}  // namespace tileattn::python
