// tileattn.Config, generated from the table of fields.
#include "tileattn/config.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "binding.hpp"
#include "core/config/fields.hpp"
#include "core/describe.hpp"
#include "util/text.hpp"

namespace tileattn::python {
namespace {

using namespace nb::literals;

constexpr const char* kClassDoc = R"(The settings of one GPU kernel: immutable and always valid.

Fields are given by keyword and read as attributes; those left out keep their defaults.
``str(config)`` is the short form, which ``Config.parse`` and ``attention(config=...)`` read.
A combination that breaks a rule raises a ValueError that names the rule.)";

std::string repr_of(nb::handle value) { return nb::repr(value).c_str(); }

nb::object to_python(DType dtype) { return nb::str(info_of(dtype).name); }
nb::object to_python(int number) { return nb::int_(number); }
nb::object to_python(bool flag) { return nb::bool_(flag); }

/// Takes a name, a framework's dtype (which prints as its name) or a NumPy scalar type.
void assign(DType& field, std::string_view name, nb::handle value) {
  const nb::str printed(nb::getattr(value, "__name__", value));
  auto text = nb::cast<std::string>(printed.attr("lower")().attr("removeprefix")("torch."));
  if (text == "fp8" || text == "fp8_e4m3" || text == "e4m3fn") text = "e4m3";
  for (const DType dtype : {DType::fp16, DType::bf16, DType::e4m3}) {
    if (text != name_of(dtype) && text != info_of(dtype).framework_name) continue;
    field = dtype;
    return;
  }
  refuse(name, " is ", repr_of(value), ", but it must be 'fp16', 'bf16' or 'e4m3'");
}

void assign(int& field, std::string_view name, nb::handle value) {
  if (PyBool_Check(value.ptr()) || PyIndex_Check(value.ptr()) == 0) {
    refuse_type(name, " is ", repr_of(value), ", but it must be an int");
  }
  if (!nb::try_cast(value.attr("__index__")(), field)) {
    refuse(name, " is ", repr_of(value), ", but it must fit in 32 bits");
  }
}

void assign(bool& field, std::string_view name, nb::handle value) {
  if (!PyBool_Check(value.ptr())) {
    refuse_type(name, " is ", repr_of(value), ", but it must be True or False");
  }
  field = value.ptr() == Py_True;
}

template <class Fields>
const Field<Fields>* find_field(const Fields& fields, std::string_view name) {
  const auto& table = table_of(fields);
  const auto* field = std::ranges::find(table, name, &Field<Fields>::name);
  return field != table.end() ? field : nullptr;
}

template <class Fields>
const Field<Fields>& field_named(const Fields& fields, std::string_view name) {
  if (const auto* field = find_field(fields, name)) return *field;
  std::string names;
  for (const auto& known : table_of(fields)) {
    names.append(names.empty() ? "" : ", ").append(known.name);
  }
  refuse_type("Config has no field '", name, "'; its fields are ", names);
}

template <class Fields>
nb::object value_of(const Fields& fields, const Field<Fields>& field) {
  return std::visit([&](auto member) { return to_python(fields.*member); }, field.member);
}

template <class Fields>
nb::object set_field(Fields& fields, std::string_view name, nb::handle value) {
  const Field<Fields>& field = field_named(fields, name);
  std::visit([&](auto member) { assign(fields.*member, name, value); }, field.member);
  return value_of(fields, field);
}

template <class Fields>
Config with_changes(Fields fields, const nb::kwargs& changes) {
  for (const auto& change : changes) {
    set_field(fields, nb::cast<std::string_view>(change.first), change.second);
  }
  return fields;
}

void construct(Config* config, nb::handle family, const nb::kwargs& fields) {
  if (family.equal(nb::str("ampere"))) {
    new (config) Config(with_changes(AmpereConfig{}, fields));
  } else if (family.equal(nb::str("hopper"))) {
    new (config) Config(with_changes(HopperConfig{}, fields));
  } else {
    refuse("family is ", repr_of(family), ", but it must be 'ampere' or 'hopper'");
  }
}

nb::object attribute(const Config& config, std::string_view name) {
  return with_fields(config, [&](const auto& fields) {
    if (const auto* field = find_field(fields, name)) return value_of(fields, *field);
    throw nb::attribute_error(
        concat("a config of the ", name_of(config.family()), " family has no ", name).c_str());
  });
}

/// The value as a config would give it back, whether or not a valid one has it.
nb::object field_value(std::string_view name, nb::handle value) {
  if (HopperConfig fields; find_field(fields, name) != nullptr) {
    return set_field(fields, name, value);
  }
  AmpereConfig fields;
  return set_field(fields, name, value);
}

/// Of all families, each once.
std::vector<std::string_view> field_names() {
  std::vector<std::string_view> names;
  for (const Family family : kFamilies) {
    with_family(family, [&](const auto& fields) {
      for (const auto& field : table_of(fields)) {
        if (std::ranges::count(names, field.name) == 0) names.push_back(field.name);
      }
    });
  }
  return names;
}

std::string constructor_call(const Config& config) {
  std::string arguments = config.family() == Family::ampere ? "" : "family='hopper'";
  with_fields(config, [&](const auto& fields) {
    for (const auto& field : table_of(fields)) {
      if (!arguments.empty()) arguments += ", ";
      arguments.append(field.name).append("=").append(repr_of(value_of(fields, field)));
    }
  });
  return "Config(" + arguments + ")";
}

/// Pickled as `Config.parse(short form)`, which does not depend on the layout of the fields.
nb::tuple pickle_recipe(const Config& config) {
  const nb::object method_caller = nb::module_::import_("operator").attr("methodcaller");
  return nb::make_tuple(method_caller("parse", config.str()), nb::make_tuple(nb::type<Config>()));
}

std::string_view text_of(nb::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

Config parse(nb::handle text) {
  if (!nb::isinstance<nb::str>(text)) {
    refuse_type("text is ", repr_of(text), ", but it must be a config's short form, as a str");
  }
  return Config::parse(text_of(text));
}

/// Parsing costs more than the rest of a call, and programs repeat a few strings.
KernelChoice parse_once(std::string_view text) {
  constexpr std::size_t kMostRemembered = 1024;
  static std::map<std::string, KernelChoice, std::less<>> parsed;  // guarded by the GIL
  if (const auto known = parsed.find(text); known != parsed.end()) return known->second;
  if (parsed.size() == kMostRemembered) parsed.clear();
  return parsed.emplace(text, parse_kernel_choice(text)).first->second;
}

/// torch.compile can read an attribute that is defined this way, but cannot call str().
void add_short_form_attribute(nb::handle type) {
  static PyGetSetDef definition{
      .name = "_short_form",
      .get = [](PyObject* config, void* /*closure*/) { return PyObject_Str(config); },
      .set = nullptr,
      .doc = nullptr,
      .closure = nullptr};
  PyObject* descriptor =
      PyDescr_NewGetSet(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition);
  if (descriptor == nullptr) throw nb::python_error();
  type.attr(definition.name) = nb::steal(descriptor);
}

}  // namespace

DType to_dtype(nb::handle dtype) {
  DType parsed{};
  assign(parsed, "dtype", dtype);
  return parsed;
}

KernelChoice to_kernel_choice(nb::handle config) {
  if (config.is_none()) return {};
  if (nb::isinstance<nb::str>(config)) return parse_once(text_of(config));
  if (nb::isinstance<Config>(config)) return nb::cast<const Config&>(config);
  refuse_type("config is ", repr_of(config),
              ", but it must be a Config, its short form, a family's name or None");
}

void bind_config(nb::module_& module) {
  nb::class_<Config> type(module, "Config", kClassDoc, nb::is_final());
  type.attr("__module__") = "tileattn";

  type.def("__init__", construct, nb::kw_only(), "family"_a.none() = "ampere", "fields"_a)
      .def_static("parse", parse, "text"_a.none(),
                  "Reads the short form, a kernel's name, a C++ literal or a repr.")
      .def(
          "replace",
          [](const Config& config, const nb::kwargs& fields) {
            return with_fields(config, [&](const auto& old) { return with_changes(old, fields); });
          },
          "Returns a copy with the given fields changed.")
      .def("to_cpp", cpp_literal, "Returns a C++ expression with this value.")
      .def_prop_ro(
          "family", [](const Config& config) { return name_of(config.family()); },
          "The name of the kernel family.")
      .def("__str__", &Config::str)
      .def("__repr__", constructor_call)
      .def("__reduce__", pickle_recipe)
      .def("__hash__", [](const Config& config) { return std::hash<std::string>{}(config.str()); })
      .def(
          "__eq__", [](const Config& left, const Config& right) { return left == right; },
          nb::is_operator());

  for (const std::string_view name : field_names()) {
    type.def_prop_ro(std::string(name).c_str(),
                     [name](const Config& config) { return attribute(config, name); });
  }
  add_short_form_attribute(type);
  module.def("field_names", field_names);
  module.def("field_value", field_value, nb::arg(), nb::arg().none());
}

}  // namespace tileattn::python
