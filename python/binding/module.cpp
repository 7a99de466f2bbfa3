#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <string>

#include "binding.hpp"
#include "core/refusal.hpp"
#include "tileattn/error.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn::python {
namespace {

PyObject* exception_type(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::value:
      return PyExc_ValueError;
    case Error::Kind::type:
      return PyExc_TypeError;
    case Error::Kind::runtime:
      break;
  }
  return PyExc_RuntimeError;
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Refusal& refusal) {
    const nb::handle type = exception_type(refusal.kind());
    const nb::object error = type(to_text(refusal.what()));
    nb::list parts;
    for (const std::string& part : refusal.parts()) parts.append(to_text(part));
    error.attr("parts") = nb::tuple(parts);
    PyErr_SetObject(type.ptr(), error.ptr());
  } catch (const Error& error) {
    PyErr_SetObject(exception_type(error.kind()), to_text(error.what()).ptr());
  }
}

void issue_warning(const std::string& message) {
  const nb::gil_scoped_acquire locked;
  nb::module_::import_("warnings").attr("warn")(to_text(message));
}

/// Python runs them on the main thread only, so no other waits for its lock.
void run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

nb::object to_text(std::string_view message) {
  return nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace");
}

}  // namespace tileattn::python

NB_MODULE(_core, module) {
  using namespace tileattn::python;
  // Frameworks leak their objects at exit, and with them any of ours that they hold.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  tileattn::set_warning_handler(issue_warning);
  tileattn::set_interrupt_check(run_signal_handlers);
  module.attr("version") = TILEATTN_VERSION;
  bind_config(module);
  bind_view(module);
  bind_attention(module);
  bind_function(module);
  bind_kernels(module);
  bind_machine(module);
  bind_options(module);
  bind_timing(module);
  bind_tune(module);
  bind_xla(module);
}
